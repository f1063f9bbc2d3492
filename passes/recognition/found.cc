#include "graft/passes/recognition/found.h"

#include <algorithm>
#include <map>
#include <ranges>

#include "graft/ir/support/status.h"

namespace graft::recognition {
namespace {

// Whether an operand of either site follows from one of the roots.
bool NeedsOwnResult(const Region& region, const Range& span,
                    const std::vector<Value>& roots, const Site& first,
                    const Site& second) {
  std::set<int> later;
  for (const Value root : roots) later.insert(root.node);
  const auto is_later = [&](Value x) { return later.contains(x.node); };
  for (auto id = static_cast<int>(span.min); id < span.max; ++id) {
    if (std::ranges::any_of(region.nodes[id].operands, is_later))
      later.insert(id);
  }
  return std::ranges::any_of(first.operands, is_later) ||
         std::ranges::any_of(second.operands, is_later);
}

std::vector<Value> CopyFusedArm(const Site& site, ArmBuilder& arm) {
  std::vector<Value> arguments = site.operands;
  for (Value& argument : arguments) argument = arm.Capture(argument);
  return arm.Inline(site.fused, arguments);
}

}  // namespace

void SiteMaker::FindShared(const std::vector<Value>& roots,
                           Found& found) const {
  std::set<int> shared;
  found.outsiders = 0;
  for (const int id : found.chain | std::views::reverse) {
    if (std::ranges::count(roots, id, &Value::node) > 0) continue;
    for (const int user : users_[id]) {
      const bool outside = !found.chain.contains(user);
      found.outsiders += outside ? 1 : 0;
      if (outside || shared.contains(user)) shared.insert(id);
    }
  }
  found.shared.assign(shared.begin(), shared.end());
}

absl::Status SiteMaker::Build(std::vector<Value> roots, ArmBuilder& arm,
                              const std::vector<Value>& results,
                              Found& found) const {
  GRAFT_ASSIGN_OR_RETURN(
      found.site, MakeSite(region_, users_, std::move(roots),
                           {found.passed.begin(), found.passed.end()}, arm,
                           results, found.shared));
  return absl::OkStatus();
}

Miss SiteMaker::Make(Probe& probe, std::vector<Value> results, int anchor,
                     Found& found) const {
  found.passed = probe.explorer.passed();
  found.chain = {probe.skipped.begin(), probe.skipped.end()};
  for (const int id : found.passed) {
    if (std::ranges::any_of(region_.nodes[id].operands, [&](Value operand) {
          return found.chain.contains(operand.node);
        }))
      found.chain.insert(id);
  }
  for (const int id : found.chain) {
    if (std::ranges::count(probe.arm.captured(), id, &Value::node) == 0)
      continue;
    return probe.Stop(Reason::kIntermediateEscapes, id,
                      "this node's result is also used in another role",
                      "use the scores and the probabilities only to weigh the "
                      "values");
  }
  found.chain.insert(probe.root);
  std::vector<Value> roots = region_.ResultsOf(probe.root);
  for (const auto& [root, result] : probe.further_results) {
    roots.push_back(root);
    results.push_back(result);
  }
  FindShared(roots, found);
  const absl::Status built = Build(std::move(roots), probe.arm, results, found);
  if (built.ok()) return std::nullopt;
  return probe.Stop(Reason::kLayout, anchor,
                    "arm 1 cannot be built: " + Message(built),
                    "use fewer axes and a finite scale");
}

// Branches whose spans are apart cannot need each other's results.
bool SiteMaker::Merge(Found& found, const Found& other) {
  std::vector<Value> roots = found.site.roots;
  const Range own = {std::ranges::min(roots).node, found.site.position};
  roots.insert(roots.end(), other.site.roots.begin(), other.site.roots.end());
  const Range span = {std::ranges::min(roots).node,
                      std::ranges::max(roots).node};
  const auto overlaps = [&](const Range& taken) {
    return taken != own && taken.min <= span.max && span.min <= taken.max;
  };
  if (std::ranges::any_of(spans_, overlaps) ||
      NeedsOwnResult(region_, span, roots, found.site, other.site))
    return false;
  Found both = found;
  both.passed.insert(other.passed.begin(), other.passed.end());
  both.chain.insert(other.chain.begin(), other.chain.end());
  ArmBuilder arm(region_);
  std::vector<Value> results = CopyFusedArm(found.site, arm);
  std::ranges::copy(CopyFusedArm(other.site, arm), std::back_inserter(results));
  FindShared(roots, both);
  if (!Build(std::move(roots), arm, results, both).ok()) return false;
  std::erase(spans_, own);
  spans_.push_back(span);
  found = std::move(both);
  return true;
}

void SiteMaker::FindOverlaps(std::span<Found* const> sites) const {
  std::map<int, std::vector<const Found*>, std::greater<>> sharers;
  for (const Found* found : sites) {
    for (const int id : found->shared) sharers[id].push_back(found);
  }
  std::map<int, std::string> needed;
  for (const auto& [id, own] : sharers) {
    for (const int user : users_[id]) {
      const auto copies = [&](const Found* x) {
        return x->chain.contains(user);
      };
      if (needed.contains(user)) {
        needed.try_emplace(id, needed[user]);
      } else if (std::ranges::none_of(own, copies)) {
        needed.try_emplace(
            id, fmt::format("{} is computed anyway, {}", Label(region_, id),
                            user == kReturned ? "as an output"
                                              : "for " + Label(region_, user)));
      }
    }
  }
  for (Found* found : sites) {
    const auto first = std::ranges::find_if(
        found->shared, [&](int id) { return needed.contains(id); });
    if (first == found->shared.end()) continue;
    Found rest = *found;
    std::erase_if(rest.shared, [&](int id) { return needed.contains(id); });
    ArmBuilder arm(region_);
    if (Build(rest.site.roots, arm, CopyFusedArm(rest.site, arm), rest).ok())
      found->site.overlap = {needed[*first], std::move(rest.site.original)};
  }
}

}  // namespace graft::recognition
