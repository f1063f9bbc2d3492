#include "graft/frontends/onnx/size_solver.h"

#include <algorithm>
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

}  // namespace

Dim SizeSolver::Declare(const std::string& name) {
  order_.try_emplace(name, static_cast<int>(order_.size()));
  return Resolve(Dim::Symbol(name));
}

Dim SizeSolver::Resolve(const Dim& dim) const {
  return dim.Substitute(solved_).Simplify(ranges_);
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
  if (!Narrow(zero)) Eliminate(zero);
  return true;
}

bool SizeSolver::AssumeOne(const Dim& dim) {
  const Dim resolved = Resolve(dim);
  const SymbolRanges positive = WithPositiveSymbols(resolved, ranges_);
  if (resolved.Simplify(positive) != 1) return false;
  Adopt(positive);
  return true;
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
