#include "graft/ir/builder.h"

#include <algorithm>
#include <numeric>

#include "graft/ir/support/interrupt.h"
#include "graft/ir/support/status.h"
#include "graft/ir/verifier.h"

namespace graft {
namespace {

absl::Status Substitute(Region& region,
                        const std::map<std::string, Dim>& replacements) {
  for (Node& node : region.nodes) {
    ForEachDim(node.op, [&](Dim& dim) { dim = dim.Substitute(replacements); });
    for (Region& arm : node.regions)
      GRAFT_RETURN_IF_ERROR(Substitute(arm, replacements));
    auto types = InferTypes(node.op, region.types(node.operands), node.regions);
    if (!types.ok()) return In(node.ToString(), types.status());
    node.types = *std::move(types);
  }
  return absl::OkStatus();
}

}  // namespace

Value Builder::Input(std::string name, Type type) {
  return Add(Parameter{std::move(type)}, {}, std::move(name));
}

Value Builder::Add(Op op, std::vector<Value> operands, std::string name) {
  return AddNode({.op = std::move(op),
                  .operands = std::move(operands),
                  .name = std::move(name)})[0];
}

std::vector<Value> Builder::AddNode(Node node) {
  return Prepare(node) ? Append(std::move(node)) : std::vector<Value>(1);
}

bool Builder::CheckDefined(std::span<const Value> values) {
  for (const Value value : values) {
    if (!value.valid() || value.node >= std::ssize(region_.nodes) ||
        value.index < 0 ||
        value.index >= std::ssize(region_.node(value).types)) {
      Fail(InvalidArgument("a value does not come from this builder"));
    }
  }
  return status_.ok();
}

bool Builder::Prepare(Node& node) {
  CheckInterrupt();
  if (!CheckDefined(node.operands)) return false;
  if (node.name.empty()) node.name = default_name_;
  auto types = InferTypes(node.op, region_.types(node.operands), node.regions);
  if (!types.ok()) {
    Fail(In(node.ToString(), types.status()));
  } else if (std::ssize(region_.nodes) == kMaxNodes) {
    Fail(InvalidArgument("more nodes than the limit of {}", kMaxNodes));
  } else {
    node.types = *std::move(types);
  }
  return status_.ok();
}

std::vector<Value> Builder::Append(Node node) {
  std::vector<Value> results(node.types.size());
  for (int i = 0; i < std::ssize(results); ++i)
    results[i] = {static_cast<int>(region_.nodes.size()), i};
  region_.nodes.push_back(std::move(node));
  return results;
}

Value Builder::Scalar(DType dtype, double value) {
  return Add(Constant{Tensor::FromDoubles(dtype, {}, {value})});
}

Value Builder::CastTo(Value value, DType dtype) {
  return type(value).dtype == dtype ? value : Add(Cast{dtype}, {value});
}

Value Builder::ReshapeTo(Value value, Shape shape) {
  return type(value).shape == shape ? value
                                    : Add(Reshape{std::move(shape)}, {value});
}

Value Builder::Permute(Value value, std::vector<int64_t> order) {
  std::vector<int64_t> unchanged(type(value).rank());
  std::iota(unchanged.begin(), unchanged.end(), 0);
  return order == unchanged ? value : Add(Transpose{std::move(order)}, {value});
}

Value Builder::MoveAxis(Value value, int64_t from, int64_t to) {
  std::vector<int64_t> order(type(value).rank());
  std::iota(order.begin(), order.end(), 0);
  order.erase(order.begin() + from);
  order.insert(order.begin() + to, from);
  return Permute(value, std::move(order));
}

const Type& Builder::type(Value value) const {
  static const Type kUnknown;
  return value.valid() ? region_.type(value) : kUnknown;
}

std::vector<Value> Builder::Inline(const Region& region,
                                   std::span<const Value> arguments,
                                   const Rewriter& rewriter) {
  if (const size_t taken = region.parameters().size();
      taken != arguments.size()) {
    Fail(InvalidArgument("a region takes {} arguments, not {}", taken,
                         arguments.size()));
  }
  std::vector<std::vector<Value>> mapped(region.nodes.size());
  size_t next_argument = 0;
  for (int id = 0; id < std::ssize(region.nodes) && status_.ok(); ++id) {
    if (region.nodes[id].Is<Parameter>()) {
      mapped[id] = {arguments[next_argument++]};
      continue;
    }
    Node node = region.nodes[id];
    for (Value& operand : node.operands)
      operand = mapped[operand.node][operand.index];
    std::optional<std::vector<Value>> replaced =
        rewriter ? rewriter(id, node) : std::nullopt;
    mapped[id] = replaced ? *std::move(replaced) : AddNode(std::move(node));
    mapped[id].resize(region.nodes[id].types.size());
  }
  std::vector<Value> results = region.results;
  for (Value& result : results)
    result = status_.ok() ? mapped[result.node][result.index] : Value{};
  return results;
}

absl::StatusOr<Region> Builder::FinishRegion(std::vector<Value> results) {
  if (!CheckDefined(results)) return status_;
  region_.results = std::move(results);
  return RemoveDeadNodes(std::exchange(region_, {}));
}

absl::StatusOr<Graph> Builder::Finish(
    const std::vector<std::pair<std::string, Value>>& outputs,
    SymbolRanges symbols) {
  Graph graph{.symbols = std::move(symbols)};
  std::vector<Value> results;
  for (const auto& [name, value] : outputs) {
    graph.result_names.push_back(name);
    results.push_back(value);
  }
  GRAFT_ASSIGN_OR_RETURN(graph.body, FinishRegion(std::move(results)));
  GRAFT_RETURN_IF_ERROR(Verify(graph));
  return graph;
}

absl::StatusOr<Graph> Rewrite(const Graph& graph, Builder& builder,
                              const Builder::Rewriter& rewriter) {
  std::vector<Value> inputs;
  for (const Value parameter : graph.body.parameters()) {
    inputs.push_back(builder.Input(graph.body.node(parameter).name,
                                   graph.body.type(parameter)));
  }
  GRAFT_ASSIGN_OR_RETURN(Region body, builder.FinishRegion(builder.Inline(
                                          graph.body, inputs, rewriter)));
  return Graph{std::move(body), graph.result_names, graph.symbols};
}

absl::StatusOr<Graph> SubstituteSymbols(
    const Graph& graph, const std::map<std::string, Dim>& replacements) {
  Graph result = graph;
  if (!replacements.empty())
    GRAFT_RETURN_IF_ERROR(Substitute(result.body, replacements));
  return result;
}

}  // namespace graft
