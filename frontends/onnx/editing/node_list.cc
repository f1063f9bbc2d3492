#include "graft/frontends/onnx/editing/node_list.h"

#include "graft/ir/support/status.h"

namespace graft::onnx {

Names::Names(pb::ModelProto& model) {
  ForEachBody(model, [&]<class Body>(const Body& body) {
    for (const auto& value : body.value_info()) taken_.insert(value.name());
    for (const pb::NodeProto& node : body.node()) {
      taken_.insert(node.name());
      taken_.insert(node.input().begin(), node.input().end());
      taken_.insert(node.output().begin(), node.output().end());
    }
    if constexpr (std::is_same_v<Body, pb::GraphProto>) {
      for (const auto& input : body.input()) taken_.insert(input.name());
      for (const auto& data : body.initializer()) taken_.insert(data.name());
      for (const auto& sparse : body.sparse_initializer())
        taken_.insert(sparse.values().name());
    } else {
      taken_.insert(body.input().begin(), body.input().end());
    }
  });
}

std::string Names::Fresh(std::string_view stem) {
  for (;;) {
    std::string name = fmt::format("graft_{}_{}", stem, count_++);
    if (taken_.insert(name).second) return name;
  }
}

std::string NodeList::Add(const std::string& op,
                          const std::vector<std::string>& inputs,
                          const std::vector<pb::AttributeProto>& attributes) {
  pb::NodeProto& node = nodes.emplace_back();
  node.set_op_type(op);
  node.set_name(names_.Fresh(op));
  for (const std::string& input : inputs) node.add_input(input);
  for (const auto& attribute : attributes) *node.add_attribute() = attribute;
  node.add_output(node.name());
  return node.name();
}

std::string NodeList::Constant(const Tensor& value) {
  return Add("Constant", {}, {TensorAttribute("value", value)});
}

std::string NodeList::Ints(const std::vector<int64_t>& values) {
  return Constant(Tensor::FromInts(DType::kI64, {std::ssize(values)}, values));
}

}  // namespace graft::onnx
