#include "graft/passes/grouping/matchers.h"

#include <algorithm>

#include "graft/ir/support/status.h"
#include "graft/passes/grouping/groups.h"

namespace graft {
namespace {

using Users = std::vector<std::vector<int>>;

struct Matcher {
  Fusion fusion;
  Fused::Kind kind;
  std::vector<int> (*match)(const Region&, const Users&, int);
};

constexpr std::array kMatchers = {
#define GRAFT_FUSION(enumerator, folder) \
  Matcher{Fusion::enumerator, Fused::Kind::enumerator, fusions::folder::Match},
#include "graft/ir/fusions.def"
#undef GRAFT_FUSION
};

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
                                               const Fusions& fusions) {
  const Users users = FindUsers(body);
  std::vector<bool> taken(body.nodes.size());
  std::vector<Group> groups;
  for (const Matcher& matcher : kMatchers) {
    if (!fusions.contains(matcher.fusion)) continue;
    for (int last = 0; last < std::ssize(body.nodes); ++last) {
      const std::vector<int> nodes = matcher.match(body, users, last);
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
