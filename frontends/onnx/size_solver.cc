#include "graft/frontends/onnx/size_solver.h"

#include <algorithm>
#include <numeric>
#include <optional>

namespace graft::onnx {
namespace {

SymbolRanges WithPositiveSymbols(const Dim& dim, SymbolRanges ranges) {
  for (const std::string& name : dim.Symbols()) {
    Range& range = ranges[name];
    range.min = std::clamp<int64_t>(1, range.min, range.max);
  }
  return ranges;
}

// Takes each symbol that is clamped by min(symbol, constant) to be below it.
SymbolRanges WithoutClamping(const Dim& dim, SymbolRanges ranges) {
  for (const Dim::Term& term : dim.terms()) {
    for (const Dim::Atom& atom : term.atoms) {
      if (atom.kind != Dim::AtomKind::kMin) continue;
      for (const int side : {0, 1}) {
        const std::string* name = atom.args[side].AsSymbol();
        const Dim& limit = atom.args[1 - side];
        if (name == nullptr || !limit.is_constant()) continue;
        Range& range = ranges[*name];
        range.max = std::clamp(limit.offset(), range.min, range.max);
      }
    }
  }
  return ranges;
}

// Drops the constant of each min(x, constant) that `chosen` accepts.
Dim DropLimits(const Dim& dim,
               const std::function<bool(const Dim::Atom&)>& chosen) {
  if (dim.terms().empty()) return dim;
  return dim.Interpret<Dim>([&](const Dim::Atom& atom) {
    if (atom.kind == Dim::AtomKind::kSymbol) return Dim::Symbol(atom.name);
    Dim a = DropLimits(atom.args[0], chosen);
    Dim b = DropLimits(atom.args[1], chosen);
    if (atom.kind == Dim::AtomKind::kFloorDiv) return FloorDiv(a, b);
    if (atom.kind == Dim::AtomKind::kMax) return Max(a, b);
    if (a.is_constant() == b.is_constant() || !chosen(atom)) return Min(a, b);
    return a.is_constant() ? b : a;
  });
}

}  // namespace

Dim SizeSolver::Declare(const std::string& name) {
  order_.try_emplace(name, static_cast<int>(order_.size()));
  return Resolve(Dim::Symbol(name));
}

Dim SizeSolver::Resolve(const Dim& dim) const {
  return Unclamped(dim.Substitute(solved_).Simplify(ranges_));
}

Dim SizeSolver::Unclamped(const Dim& dim) const {
  if (unclamped_.empty()) return dim;
  const auto is_unclamped = [&](const Dim::Atom& atom) {
    return unclamped_.contains(atom.text);
  };
  return DropLimits(dim, is_unclamped).Simplify(ranges_);
}

// No range says that a sum stays within a table. A slice of the table says it,
// once it is no longer clamped: its bounds are checked when inputs bind.
bool SizeSolver::Unclamp(const Dim& zero) {
  std::set<std::string> limits;
  const Dim rest = DropLimits(zero, [&](const Dim::Atom& atom) {
    limits.insert(atom.text);
    return true;
  });
  if (limits.empty() || rest.Simplify(ranges_) != 0) return false;
  unclamped_.merge(limits);
  ++facts_;
  return true;
}

bool SizeSolver::Eliminate(const Dim& zero) {
  std::optional<std::pair<std::string, Dim>> best;
  for (const std::string& name : zero.Symbols()) {
    for (const int sign : {1, -1}) {
      const Dim value = Dim::Symbol(name) + zero * sign;
      if (value.Uses(name) || !ProveLessEqual(0, value, ranges_)) continue;
      if (!best || order_[name] > order_[best->first]) best = {name, value};
    }
  }
  if (!best) return false;
  for (auto& [name, value] : solved_) value = value.Substitute({*best});
  solved_.insert(*best);
  ranges_.erase(best->first);
  ++facts_;
  return true;
}

void SizeSolver::Adopt(const SymbolRanges& narrowed) {
  if (narrowed != ranges_) ++facts_;
  ranges_ = narrowed;
}

bool SizeSolver::Narrow(const Dim& zero) {
  const SymbolRanges unclamped = WithoutClamping(zero, ranges_);
  for (const SymbolRanges& ranges :
       {unclamped, WithPositiveSymbols(zero, ranges_),
        WithPositiveSymbols(zero, unclamped)}) {
    if (zero.Simplify(ranges) != 0) continue;
    Adopt(ranges);
    return true;
  }
  return false;
}

bool SizeSolver::AssumeEqual(const Dim& a, const Dim& b) {
  const Dim zero = Resolve(a - b);
  if (zero == 0) return true;
  if (!zero.valid() || !zero.Bounds(ranges_).Contains(0)) return false;
  // What neither explains is left to the check when inputs bind.
  if (!Narrow(zero) && !Unclamp(zero)) Eliminate(zero);
  return true;
}

bool SizeSolver::AssumeOne(const Dim& dim) {
  const Dim resolved = Resolve(dim);
  const SymbolRanges positive = WithPositiveSymbols(resolved, ranges_);
  if (resolved.Simplify(positive) != 1) return false;
  Adopt(positive);
  return true;
}

void SizeSolver::AssumePositive(const Dim& dim) {
  const Dim resolved = Resolve(dim);
  const std::set<std::string> names = resolved.Symbols();
  if (names.size() != 1) return;
  const std::string& name = *names.begin();
  const Range allowed = Dim::Symbol(name).Bounds(ranges_);
  // Bisects for the first value up to which `dim` may be positive.
  Range first = allowed;
  while (first.min < first.max) {
    const int64_t middle = std::midpoint(first.min, first.max);
    if (resolved.Bounds({{name, {allowed.min, middle}}}).max < 1) {
      first.min = middle + 1;
    } else {
      first.max = middle;
    }
  }
  if (first.min == allowed.min) return;
  ranges_[name] = {first.min, allowed.max};
  ++facts_;
}

bool SizeSolver::AssumeAtLeast(const Dim& dim, int64_t least) {
  const Dim resolved = Resolve(dim);
  if (ProveLessEqual(least, resolved, ranges_)) return true;
  const SymbolRanges positive = WithPositiveSymbols(resolved, ranges_);
  if (!ProveLessEqual(least, resolved, positive)) return false;
  Adopt(positive);
  return true;
}

}  // namespace graft::onnx
