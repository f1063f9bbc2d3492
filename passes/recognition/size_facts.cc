#include "graft/passes/recognition/size_facts.h"

#include <algorithm>
#include <functional>
#include <optional>

namespace graft::recognition {
namespace {

using Atom = Dim::Atom;
using AtomKind = Dim::AtomKind;

constexpr size_t kMaxFacts = 8;

// Says whether the first argument of a minimum or maximum is the smaller.
using Judge = std::function<std::optional<bool>(const Dim&, const Dim&)>;

// Innermost first, it drops each minimum and maximum that `judge` decides.
Dim Decide(const Dim& size, const Judge& judge) {
  if (size.terms().empty()) return size;
  return size.Interpret<Dim>([&](const Atom& atom) {
    if (atom.kind == AtomKind::kSymbol) return Dim::Symbol(atom.name);
    const Dim a = Decide(atom.args[0], judge);
    const Dim b = Decide(atom.args[1], judge);
    if (atom.kind == AtomKind::kFloorDiv) return FloorDiv(a, b);
    const bool least = atom.kind == AtomKind::kMin;
    if (const std::optional<bool> first = judge(a, b))
      return *first == least ? a : b;
    return least ? Min(a, b) : Max(a, b);
  });
}

bool Follows(const Dim& slack, const std::vector<Dim>& facts,
             const SymbolRanges& ranges) {
  return ProveLessEqual(0, slack, ranges) ||
         std::ranges::any_of(facts, [&](const Dim& fact) {
           return ProveLessEqual(fact, slack, ranges);
         });
}

// `open` gets the arguments' difference for the first that stays undecided.
Dim DecideBy(const Dim& size, const std::vector<Dim>& facts,
             const SymbolRanges& ranges, std::optional<Dim>& open) {
  return Decide(size, [&](const Dim& a, const Dim& b) -> std::optional<bool> {
    if (Follows(b - a, facts, ranges)) return true;
    if (Follows(a - b, facts, ranges)) return false;
    if (!open) open = b - a;
    return std::nullopt;
  });
}

bool FollowsInEachCase(const Dim& slack, std::vector<Dim> facts,
                       const SymbolRanges& ranges) {
  std::optional<Dim> open;
  const Dim simpler = DecideBy(slack, facts, ranges, open);
  if (Follows(simpler, facts, ranges)) return true;
  if (!open || facts.size() >= kMaxFacts) return false;
  facts.push_back(*open);
  if (!FollowsInEachCase(simpler, facts, ranges)) return false;
  facts.back() = *open * -1;
  return FollowsInEachCase(simpler, facts, ranges);
}

}  // namespace

void SizeFacts::KnowPositive(const Dim& size) {
  if (const std::string* symbol = size.AsSymbol()) {
    Range& range = ranges_[*symbol];
    range.min = std::clamp<int64_t>(1, range.min, range.max);
  }
}

bool SizeFacts::KnowEqual(const Dim& smaller, const Dim& size) {
  const Dim slack = smaller.Bounds(ranges_).max - size;
  if (!slack.valid() || slacks_.size() == kMaxFacts ||
      Follows(slack, slacks_, ranges_))
    return false;
  slacks_.push_back(slack);
  return true;
}

bool SizeFacts::AtMost(const Dim& a, const Dim& b) const {
  return FollowsInEachCase(b - a, slacks_, ranges_);
}

Dim SizeFacts::Known(const Dim& size) const {
  std::optional<Dim> open;
  return slacks_.empty() ? size : DecideBy(size, slacks_, ranges_, open);
}

}  // namespace graft::recognition
