#include "graft/frontends/onnx/delegate.h"

#include <absl/strings/match.h>

#include <limits>
#include <list>

#include "graft/frontends/onnx/formula.h"
#include "graft/frontends/onnx/op_index.h"
#include "graft/ir/support/text.h"

namespace graft::onnx {
namespace {

Value Delegate(NodeContext& c, const std::string& type,
               std::vector<Value> inputs, Attributes attributes) {
  Builder& b = c.builder();
  if (!b.status().ok()) return {};
  pb::NodeProto node;
  node.set_op_type(type);
  NodeContext inner = c.For({.opset = c.opset(),
                             .attributes = std::move(attributes),
                             .inputs = std::move(inputs),
                             .outputs = {true},
                             .name = c.name()});
  const Result result = FindLowering(node)->lower(inner);
  b.Fail(result.status());
  if (!inner.further_outputs().empty())
    c.further_outputs() = inner.further_outputs();
  return result.value_or(Value{});
}

}  // namespace

Value LowerAs(NodeContext& c, const std::string& type,
              std::vector<Value> inputs) {
  return Delegate(c, type, std::move(inputs), c.attributes());
}

Value LowerWith(NodeContext& c, const std::string& type,
                std::vector<Value> inputs, const FloatAttributes& attributes) {
  std::list<pb::AttributeProto> protos;
  Attributes bound;
  for (const auto& [name, value] : attributes) {
    protos.emplace_back().set_f(static_cast<float>(value));
    bound[name] = &protos.back();
  }
  return Delegate(c, type, std::move(inputs), std::move(bound));
}

absl::StatusOr<Activation> Activation::Named(const std::string& name) {
  static const std::map<std::string, std::vector<std::string>> kParameters = {
      {"Affine", {"alpha", "beta"}},
      {"Celu", {"alpha"}},
      {"Clip", {"min", "max"}},
      {"Elu", {"alpha"}},
      {"HardSigmoid", {"alpha", "beta"}},
      {"HardSwish", {}},
      {"LeakyRelu", {"alpha"}},
      {"Relu", {}},
      {"ScaledTanh", {"alpha", "beta"}},
      {"Selu", {"alpha", "gamma"}},
      {"Sigmoid", {}},
      {"Softplus", {}},
      {"Softsign", {}},
      {"Tanh", {}},
      {"ThresholdedRelu", {"alpha"}},
  };
  for (const auto& [type, parameters] : kParameters) {
    if (!absl::EqualsIgnoreCase(type, name)) continue;
    Activation activation;
    activation.type_ = type;
    activation.parameters_ = parameters;
    return activation;
  }
  return Unimplemented("the activation {} is not supported", Quote(name));
}

Value Activation::Apply(NodeContext& c, Value x) const {
  constexpr double kUnbounded = std::numeric_limits<double>::infinity();
  const auto value = [&](const char* parameter, double otherwise) {
    const auto found = values_.find(parameter);
    return found == values_.end() ? otherwise : found->second;
  };
  const Formula given(c, x);
  if (type_ == "Affine") return given * value("alpha", 1) + value("beta", 0);
  if (type_ == "ScaledTanh")
    return (given * value("beta", 1)).Apply(Fn::kTanh) * value("alpha", 1);
  if (type_ == "Clip")
    return given.Clamped(value("min", -kUnbounded), value("max", kUnbounded));
  return LowerWith(c, type_, {x}, values_);
}

}  // namespace graft::onnx
