#include "graft/ir/origin.h"

#include <absl/hash/hash.h>

#include "graft/ir/attribute_printer.h"
#include "graft/ir/support/status.h"

namespace graft {
namespace {

size_t Fingerprint(const Region& region, size_t hash) {
  const auto add = [&](const std::vector<Value>& values) {
    for (const Value value : values)
      hash = absl::HashOf(hash, value.node, value.index);
  };
  const TensorReference where = [](const Tensor& tensor) {
    return fmt::format("{}", tensor.identity());
  };
  for (const Node& node : region.nodes) {
    hash = absl::HashOf(hash, OpName(node.op), PrintAttributes(node.op, where));
    if (node.Is<Parameter>()) hash = absl::HashOf(hash, node.name);
    add(node.operands);
    for (const Region& inner : node.regions) hash = Fingerprint(inner, hash);
  }
  add(region.results);
  return hash;
}

size_t Fingerprint(const Graph& graph) {
  return Fingerprint(graph.body, absl::HashOf(graph.result_names));
}

}  // namespace

void Origin::AttachTo(Graph& graph) const {
  auto copy = std::make_shared<Origin>(*this);
  copy->fingerprint_ = Fingerprint(graph);
  graph.origin = std::move(copy);
}

const Origin* Origin::Of(const Graph& graph) {
  const Origin* origin = graph.origin.get();
  return origin != nullptr && origin->fingerprint_ == Fingerprint(graph)
             ? origin
             : nullptr;
}

void ForEachConstant(const Region& region,
                     const std::function<void(const Tensor&)>& visit) {
  for (const Node& node : region.nodes) {
    if (const auto* constant = node.As<Constant>()) visit(constant->value);
    for (const Region& inner : node.regions) ForEachConstant(inner, visit);
  }
}

}  // namespace graft
