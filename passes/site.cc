#include "graft/passes/site.h"

#include <algorithm>
#include <map>
#include <set>

#include "graft/ir/support/status.h"
#include "graft/ir/verifier.h"

namespace graft {
namespace {

std::set<int> Interior(const std::vector<std::vector<int>>& users, int root,
                       std::vector<int> candidates) {
  std::set<int> interior = {root};
  std::sort(candidates.rbegin(), candidates.rend());
  for (const int id : candidates) {
    if (std::all_of(users[id].begin(), users[id].end(),
                    [&](int user) { return interior.contains(user); }))
      interior.insert(id);
  }
  return interior;
}

std::vector<Value> Declare(Builder& arm, const Region& region,
                           const std::vector<Value>& operands) {
  std::vector<Value> parameters;
  parameters.reserve(operands.size());
  for (const Value operand : operands)
    parameters.push_back(
        arm.Input(region.node(operand).name, region.type(operand)));
  return parameters;
}

absl::StatusOr<Region> CopyInterior(const Region& region, const Site& site) {
  Builder arm;
  const std::vector<Value> parameters = Declare(arm, region, site.operands);
  std::map<Value, Value> mapped;
  for (size_t i = 0; i < parameters.size(); ++i)
    mapped[site.operands[i]] = parameters[i];
  std::vector<Value> results;
  for (const int id : site.interior) {
    Node node = region.nodes[id];
    for (Value& operand : node.operands) operand = mapped[operand];
    results = arm.AddNode(std::move(node));
    for (int i = 0; i < std::ssize(results); ++i) mapped[{id, i}] = results[i];
  }
  return arm.FinishRegion(results);
}

}  // namespace

Value ArmBuilder::Capture(Value outer) {
  const auto found = std::find(captured_.begin(), captured_.end(), outer);
  if (found != captured_.end()) return parameters_[found - captured_.begin()];
  captured_.push_back(outer);
  return parameters_.emplace_back(
      Input(outer_.node(outer).name, outer_.type(outer)));
}

absl::StatusOr<Site> MakeSite(const Region& region,
                              const std::vector<std::vector<int>>& users,
                              int root, std::vector<int> candidates,
                              ArmBuilder& fused,
                              const std::vector<Value>& fused_results) {
  Site site{.root = root, .operands = fused.captured()};
  for (const Value operand : site.operands) {
    if (operand.node >= root && !region.node(operand).Is<Parameter>()) {
      return InvalidArgument("{} is defined after {}",
                             region.node(operand).ToString(),
                             region.nodes[root].ToString());
    }
    std::erase(candidates, operand.node);
  }
  const std::set<int> interior = Interior(users, root, std::move(candidates));
  site.interior.assign(interior.begin(), interior.end());
  for (const int id : interior) {
    for (const Value operand : region.nodes[id].operands) {
      if (!interior.contains(operand.node)) fused.Capture(operand);
    }
  }
  site.operands = fused.captured();
  GRAFT_ASSIGN_OR_RETURN(site.original, CopyInterior(region, site));
  GRAFT_ASSIGN_OR_RETURN(const Region body, fused.FinishRegion(fused_results));
  // Once more, so that the parameters come first, as they do in arm 0.
  Builder arm;
  GRAFT_ASSIGN_OR_RETURN(
      site.fused,
      arm.FinishRegion(arm.Inline(body, Declare(arm, region, site.operands))));
  return site;
}

const Node* FindAttention(const Region& arm) {
  const auto is_attention = [](const Node& node) { return node.IsAttention(); };
  if (std::count_if(arm.nodes.begin(), arm.nodes.end(), is_attention) != 1)
    return nullptr;
  return &*std::find_if(arm.nodes.begin(), arm.nodes.end(), is_attention);
}

absl::StatusOr<Graph> EmitBranches(const Graph& graph,
                                   const std::vector<Emission>& emissions) {
  if (emissions.empty()) return graph;
  Graph staged = graph;
  for (const auto& [site, branch] : emissions) {
    Node& root = staged.body.nodes[site.root];
    root.op = branch;
    root.operands = site.operands;
    root.regions = {site.original, site.fused};
  }
  // The copy checks the arms' types and drops the nodes that moved into arm 0.
  Builder builder;
  GRAFT_ASSIGN_OR_RETURN(Graph result,
                         In("emitting a branch", Rewrite(staged, builder)));
  GRAFT_RETURN_IF_ERROR(In("after emitting branches", Verify(result)));
  return result;
}

}  // namespace graft
