#include "graft/passes/decoder/edits.h"

#include <algorithm>

#include "graft/ir/folding_builder.h"
#include "graft/ir/support/status.h"
#include "graft/passes/recognition/named_sites.h"

namespace graft {

absl::StatusOr<Graph> ReplaceInputs(
    const Graph& graph,
    const std::function<std::optional<Value>(Builder&, const Node&)>& replace) {
  Builder b;
  std::vector<Value> inputs;
  for (const Value input : graph.body.parameters()) {
    const Node& node = graph.body.node(input);
    const std::optional<Value> other = replace(b, node);
    inputs.push_back(other ? *other : b.Input(node.name, node.types[0]));
  }
  GRAFT_ASSIGN_OR_RETURN(Region body,
                         b.FinishRegion(b.Inline(graph.body, inputs)));
  return Graph{std::move(body), graph.result_names, graph.symbols};
}

absl::StatusOr<Graph> WithoutUnreadInputs(const Graph& graph,
                                          const std::set<std::string>& names) {
  const std::vector<std::vector<int>> users = FindUsers(graph.body);
  return ReplaceInputs(graph, [&](Builder&, const Node& input) {
    const bool dropped = names.contains(input.name) &&
                         users[&input - graph.body.nodes.data()].empty();
    return dropped ? std::optional(Value()) : std::nullopt;
  });
}

Graph WithOutputs(Graph graph,
                  const std::function<bool(const std::string&)>& wanted) {
  const std::vector<std::string> names = std::exchange(graph.result_names, {});
  const std::vector<Value> results = std::exchange(graph.body.results, {});
  for (size_t i = 0; i < names.size(); ++i) {
    if (!wanted(names[i])) continue;
    graph.result_names.push_back(names[i]);
    graph.body.results.push_back(results[i]);
  }
  graph.body = RemoveDeadNodes(std::move(graph.body));
  return graph;
}

absl::StatusOr<Graph> WithoutArms(const Graph& graph) {
  Builder builder;
  Builder::Rewriter original =
      [&](int, const Node& node) -> std::optional<std::vector<Value>> {
    if (node.regions.empty() || node.IsControl()) return std::nullopt;
    return builder.Inline(node.regions[0], node.operands, original);
  };
  return Rewrite(graph, builder, original);
}

absl::StatusOr<Graph> WithAttentionOps(
    const Graph& graph, const std::function<bool(const Node&)>& wanted) {
  const auto is_wanted = [&](const Region& arm) {
    const Node* node = FindAttention(arm);
    return node != nullptr && wanted(*node);
  };
  const Graph named = WithDistinctNames(graph);
  std::vector<Emission> emissions;
  std::set<int> taken;
  for (Candidate& candidate : FindNamedCandidates(named)) {
    std::optional<Site>& site = candidate.site;
    if (site && is_wanted(site->fused) && taken.insert(site->position).second)
      emissions.push_back({*std::move(site), {}});
  }
  if (emissions.empty()) return graph;
  GRAFT_ASSIGN_OR_RETURN(const Graph branched, EmitBranches(named, emissions));
  FoldingBuilder b(graph.symbols);
  return Rewrite(
      branched, b,
      [&](int, const Node& branch) -> std::optional<std::vector<Value>> {
        if (!branch.Is<Branch>() || !is_wanted(branch.regions[1]))
          return std::nullopt;
        return b.Inline(branch.regions[1], branch.operands);
      });
}

std::set<std::string> SymbolsOfInputs(
    const Graph& graph, const std::function<bool(const std::string&)>& wanted) {
  std::set<std::string> symbols;
  for (const Value input : graph.body.parameters()) {
    if (!wanted(graph.body.node(input).name)) continue;
    for (const Dim& extent : graph.body.type(input).shape)
      symbols.merge(extent.Symbols());
  }
  return symbols;
}

absl::Status ReplaceSizes(Region& region,
                          const std::function<Dim(const Dim&)>& replace) {
  for (Node& node : region.nodes) {
    ForEachDim(node.op, [&](Dim& size) { size = replace(size); });
    for (Region& inner : node.regions)
      GRAFT_RETURN_IF_ERROR(ReplaceSizes(inner, replace));
    GRAFT_ASSIGN_OR_RETURN(
        node.types,
        In(node.ToString(),
           InferTypes(node.op, region.types(node.operands), node.regions)));
  }
  return absl::OkStatus();
}

absl::StatusOr<Graph> ReplaceSymbols(
    const Graph& graph, const std::map<std::string, Dim>& replacements) {
  GRAFT_ASSIGN_OR_RETURN(Graph result, SubstituteSymbols(graph, replacements));
  result.symbols.clear();
  for (const auto& [name, range] : graph.symbols) {
    const Dim becomes = Dim::Symbol(name).Substitute(replacements);
    if (becomes.AsSymbol() == nullptr) continue;
    Range& own = result.symbols[*becomes.AsSymbol()];
    own = {std::max(own.min, range.min), std::min(own.max, range.max)};
  }
  return result;
}

}  // namespace graft
