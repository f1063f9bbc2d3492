#include "graft/passes/site.h"

#include <algorithm>
#include <map>
#include <set>

#include "graft/ir/support/status.h"
#include "graft/ir/verifier.h"

namespace graft {
namespace {

std::set<int> Interior(const std::vector<std::vector<int>>& users,
                       const std::vector<Value>& roots,
                       std::vector<int> candidates) {
  std::set<int> interior;
  for (const Value root : roots) interior.insert(root.node);
  std::sort(candidates.rbegin(), candidates.rend());
  for (const int id : candidates) {
    if (std::all_of(users[id].begin(), users[id].end(),
                    [&](int user) { return interior.contains(user); }))
      interior.insert(id);
  }
  return interior;
}

// Copies a graph in its own order, but for a Branch in place of each site. What
// a site reads may come after it, and a view of one of its roots before it.
class Emitter {
 public:
  Emitter(const Graph& graph, const std::vector<Emission>& emissions)
      : body_(graph.body),
        sites_(body_.nodes.size()),
        copies_(body_.nodes.size()),
        begun_(body_.nodes.size()) {
    for (const Emission& emission : emissions) {
      for (const int id : emission.site.interior) sites_[id] = &emission;
    }
  }

  absl::StatusOr<Region> Run() {
    for (const Value input : body_.parameters()) Copy(input.node);
    for (int id = 0; id < std::ssize(body_.nodes); ++id) {
      const Node& node = body_.nodes[id];
      const bool waits = node.IsLayout() && !IsThere(node.operands[0]);
      if (Leader(id) == id && (sites_[id] != nullptr || !waits)) Demand(id);
    }
    for (const Value result : body_.results) Demand(Leader(result.node));
    return builder_.FinishRegion(Mapped(body_.results));
  }

 private:
  // The node whose copy brings this one's results.
  int Leader(int id) const {
    return sites_[id] == nullptr ? id : sites_[id]->site.position;
  }
  bool IsThere(Value value) const {
    return !copies_[Leader(value.node)].empty();
  }
  const std::vector<Value>& OperandsOf(int id) const {
    return sites_[id] == nullptr ? body_.nodes[id].operands
                                 : sites_[id]->site.operands;
  }

  std::vector<Value> Mapped(std::vector<Value> values) const {
    for (Value& value : values) {
      const std::vector<Value>& copies = copies_[value.node];
      value = value.index < std::ssize(copies) ? copies[value.index] : Value{};
    }
    return values;
  }

  void Demand(int leader) {
    for (std::vector pending = {leader};
         !pending.empty() && builder_.status().ok();) {
      const int id = pending.back();
      const std::vector<Value>& operands = OperandsOf(id);
      const auto missing = std::ranges::find_if(
          operands, [&](Value operand) { return !IsThere(operand); });
      begun_[id] = true;
      if (missing == operands.end()) {
        if (copies_[id].empty()) Copy(id);
        pending.pop_back();
      } else if (begun_[pending.emplace_back(Leader(missing->node))]) {
        builder_.Fail(InvalidArgument("{} would need its own result",
                                      body_.nodes[id].ToString()));
      }
    }
  }

  void Copy(int id) {
    if (sites_[id] == nullptr) {
      Node node = body_.nodes[id];
      node.operands = Mapped(node.operands);
      copies_[id] = builder_.AddNode(std::move(node));
      return;
    }
    const auto& [site, branch] = *sites_[id];
    const std::vector<Value> results =
        builder_.AddNode({branch,
                          Mapped(site.operands),
                          body_.nodes[id].name,
                          {site.original, site.fused}});
    for (const int member : site.interior)
      copies_[member].resize(body_.nodes[member].types.size());
    for (size_t i = 0; i < std::min(results.size(), site.roots.size()); ++i)
      copies_[site.roots[i].node][site.roots[i].index] = results[i];
  }

  const Region& body_;
  Builder builder_;
  // By node.
  std::vector<const Emission*> sites_;
  std::vector<std::vector<Value>> copies_;
  std::vector<bool> begun_;
};

}  // namespace

std::vector<Value> Declare(Builder& arm, const Region& region,
                           const std::vector<Value>& operands) {
  std::vector<Value> parameters;
  parameters.reserve(operands.size());
  for (const Value operand : operands)
    parameters.push_back(
        arm.Input(region.node(operand).name, region.type(operand)));
  return parameters;
}

absl::StatusOr<Region> CopyNodes(const Region& region,
                                 std::span<const int> nodes,
                                 const std::vector<Value>& operands,
                                 std::vector<Value> results) {
  Builder arm;
  const std::vector<Value> parameters = Declare(arm, region, operands);
  std::map<Value, Value> mapped;
  for (size_t i = 0; i < parameters.size(); ++i)
    mapped[operands[i]] = parameters[i];
  for (const int id : nodes) {
    Node node = region.nodes[id];
    for (Value& operand : node.operands) operand = mapped[operand];
    for (const Value copy : arm.AddNode(std::move(node)))
      mapped[{id, copy.index}] = copy;
  }
  for (Value& result : results) result = mapped[result];
  return arm.FinishRegion(std::move(results));
}

Value ArmBuilder::Capture(Value outer) {
  const auto found = std::find(captured_.begin(), captured_.end(), outer);
  if (found != captured_.end()) return parameters_[found - captured_.begin()];
  captured_.push_back(outer);
  return parameters_.emplace_back(
      Input(outer_.node(outer).name, outer_.type(outer)));
}

absl::StatusOr<Site> MakeSite(const Region& region,
                              const std::vector<std::vector<int>>& users,
                              std::vector<Value> roots,
                              std::vector<int> candidates, ArmBuilder& fused,
                              const std::vector<Value>& fused_results,
                              std::span<const int> shared) {
  Site site{std::ranges::max(roots).node, std::move(roots)};
  for (const Value operand : fused.captured()) {
    if (operand.node >= site.position &&
        !region.node(operand).Is<Parameter>()) {
      return InvalidArgument("{} is defined after {}",
                             region.node(operand).ToString(),
                             region.nodes[site.position].ToString());
    }
    std::erase(candidates, operand.node);
  }
  std::set<int> copied = Interior(users, site.roots, std::move(candidates));
  site.interior.assign(copied.begin(), copied.end());
  copied.insert(shared.begin(), shared.end());
  for (const int id : copied) {
    for (const Value operand : region.nodes[id].operands) {
      if (!copied.contains(operand.node)) fused.Capture(operand);
    }
  }
  site.operands = fused.captured();
  GRAFT_ASSIGN_OR_RETURN(
      site.original,
      CopyNodes(region, std::vector(copied.begin(), copied.end()),
                site.operands, site.roots));
  GRAFT_ASSIGN_OR_RETURN(const Region body, fused.FinishRegion(fused_results));
  // Once more, so that the parameters come first, as they do in arm 0.
  Builder arm;
  GRAFT_ASSIGN_OR_RETURN(
      site.fused,
      arm.FinishRegion(arm.Inline(body, Declare(arm, region, site.operands))));
  return site;
}

Site SiteOfBranch(const Region& region, int id) {
  const Node& node = region.nodes[id];
  return {id,
          region.ResultsOf(id),
          {id},
          node.operands,
          node.regions[0],
          node.regions[1],
          node.As<Branch>()->sites};
}

const Node* FindAttention(const Region& arm) {
  const auto found = std::ranges::find_if(arm.nodes, &Node::IsAttention);
  return found == arm.nodes.end() ? nullptr : &*found;
}

absl::StatusOr<Graph> EmitBranches(const Graph& graph,
                                   const std::vector<Emission>& emissions) {
  if (emissions.empty()) return graph;
  Graph result{{}, graph.result_names, graph.symbols};
  GRAFT_ASSIGN_OR_RETURN(
      result.body, In("emitting a branch", Emitter(graph, emissions).Run()));
  GRAFT_RETURN_IF_ERROR(In("after emitting branches", Verify(result)));
  return result;
}

}  // namespace graft
