#include "graft/frontends/onnx/scope.h"

#include <algorithm>

#include "graft/frontends/onnx/protos.h"

namespace graft::onnx {
namespace {

bool MayBelongToAttention(const Node& node) {
  return node.Is<MatMul>() || node.Is<Softmax>() || node.Is(Fn::kExp) ||
         node.HasDecomposition();
}

void NoteValue(std::string_view name, int producer, const Scope& scope,
               GraphMap& map) {
  if (name.empty() || map.values.contains(name)) return;
  const absl::StatusOr<Item> item = scope.Find(name);
  if (!item.ok() || !item->tensor.valid() || item->foreign) return;
  const KnownTensor* known = scope.builder.Known(item->tensor);
  map.values.emplace(
      name, NamedValue{scope.builder.type(item->tensor),
                       known != nullptr ? std::optional(*known) : std::nullopt,
                       producer, item->tensor});
}

}  // namespace

void MapKeeper::Note(const pb::GraphProto& graph, const Scope& scope,
                     std::span<const int> starts, const Items& results) {
  std::erase_if(maps, [&](const GraphMap& map) {
    return map.proto == &graph && map.call == scope.call;
  });
  const std::vector<Node>& nodes = scope.builder.region().nodes;
  if (!scope.is_main() && std::none_of(nodes.begin() + starts.front(),
                                       nodes.end(), MayBelongToAttention))
    return;
  GraphMap map{&graph, scope.call, {.symbols = scope.solver.AllRanges()}};
  for (const pb::ValueInfoProto& input : graph.input())
    NoteValue(input.name(), -1, scope, map);
  for (int i = 0; i < graph.node_size(); ++i) {
    map.calls.push_back(functions_.Find(graph.node(i)) != nullptr);
    for (const std::string& name : graph.node(i).input())
      NoteValue(name, -1, scope, map);
    for (const std::string& name : graph.node(i).output())
      NoteValue(name, i, scope, map);
  }
  // A branch that was written beside its node shares the values around it.
  for (const Scope* at = &scope; at->outer != nullptr && at->region == nullptr;
       at = at->outer) {
    for (const auto& [name, item] : at->outer->items)
      NoteValue(name, -1, scope, map);
  }
  Region written{nodes};
  for (const Item& item : results) {
    if (item.tensor.valid()) written.results.push_back(item.tensor);
    if (!item.sequence) continue;
    std::ranges::copy(item.sequence->items,
                      std::back_inserter(written.results));
    if (item.sequence->packed)
      written.results.push_back(item.sequence->packed->data);
  }
  CompleteMap(written, starts, map);
  maps.push_back(std::move(map));
}

void MapKeeper::Forget(const pb::NodeProto& node) {
  for (const pb::GraphProto* graph : GraphsOf(node)) {
    std::erase_if(maps,
                  [&](const GraphMap& map) { return map.proto == graph; });
    for (const pb::NodeProto& inner : graph->node()) Forget(inner);
  }
}

}  // namespace graft::onnx
