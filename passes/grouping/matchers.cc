#include "graft/passes/grouping/matchers.h"

#include <algorithm>
#include <functional>

#include "graft/ir/support/status.h"
#include "graft/passes/grouping/draft.h"

namespace graft {
namespace {

using Users = std::vector<std::vector<int>>;

struct Matcher {
  Fusion fusion;
  Fused::Kind kind;
  std::function<std::vector<int>(const Region&, const Users&, int)> match;
};

std::vector<Matcher> MatchersFor(const GroupRules& rules) {
  return {
#define GRAFT_FUSION(enumerator, folder) \
  {Fusion::enumerator, Fused::Kind::enumerator, fusions::folder::Match},
#include "graft/ir/fusions.def"
#undef GRAFT_FUSION
      {Fusion::kAddmm, Fused::Kind::kAddmm,
       [&](const Region& body, const Users& users, int first) {
         return grouping::MatchAddmm(body, users, first, rules);
       }}};
}

absl::StatusOr<Site> SiteOfNodes(const Region& body, const Users& users,
                                 std::vector<int> nodes) {
  Site site{.position = nodes.back(), .interior = std::move(nodes)};
  const auto inside = [&](int id) {
    return std::ranges::binary_search(site.interior, id);
  };
  for (const int id : site.interior) {
    for (const Value operand : body.nodes[id].operands) {
      if (!inside(operand.node) &&
          std::ranges::count(site.operands, operand) == 0)
        site.operands.push_back(operand);
    }
    if (std::ranges::all_of(users[id], inside)) continue;
    for (const Value result : body.ResultsOf(id)) site.roots.push_back(result);
  }
  GRAFT_ASSIGN_OR_RETURN(
      site.original, CopyNodes(body, site.interior, site.operands, site.roots));
  return site;
}

}  // namespace

absl::StatusOr<std::vector<Group>> MatchGroups(const Region& body,
                                               const GroupRules& rules) {
  const Users users = FindUsers(body);
  std::vector<bool> taken(body.nodes.size());
  std::vector<Group> groups;
  for (const Matcher& matcher : MatchersFor(rules)) {
    if (!rules.fusions.contains(matcher.fusion)) continue;
    for (int at = 0; at < std::ssize(body.nodes); ++at) {
      const std::vector<int> nodes = matcher.match(body, users, at);
      if (nodes.empty() ||
          std::ranges::any_of(nodes, [&](int id) { return taken[id]; }))
        continue;
      GRAFT_ASSIGN_OR_RETURN(Site site, SiteOfNodes(body, users, nodes));
      if (std::ssize(site.operands) > kMaxFusedInputs ||
          !Range{1, kMaxFusedOutputs}.Contains(std::ssize(site.roots)))
        continue;
      for (const int id : nodes) taken[id] = true;
      groups.push_back({matcher.kind, std::move(site)});
    }
  }
  return groups;
}

}  // namespace graft
