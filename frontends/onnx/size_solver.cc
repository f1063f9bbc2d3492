#include "graft/frontends/onnx/size_solver.h"

#include <algorithm>
#include <numeric>
#include <optional>

#include "graft/ir/control.h"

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

// With the listed argument in place of each listed minimum.
Dim DropLimits(const Dim& dim, const std::map<std::string, int>& sides) {
  if (dim.terms().empty()) return dim;
  return dim.Interpret<Dim>([&](const Dim::Atom& atom) {
    if (atom.kind == Dim::AtomKind::kSymbol) return Dim::Symbol(atom.name);
    if (const auto side = sides.find(atom.text); side != sides.end())
      return DropLimits(atom.args[side->second], sides);
    const Dim a = DropLimits(atom.args[0], sides);
    const Dim b = DropLimits(atom.args[1], sides);
    if (atom.kind == Dim::AtomKind::kFloorDiv) return FloorDiv(a, b);
    return atom.kind == Dim::AtomKind::kMax ? Max(a, b) : Min(a, b);
  });
}

void ListMinima(const Dim& dim, std::vector<Dim::Atom>& minima) {
  for (const Dim::Term& term : dim.terms()) {
    for (const Dim::Atom& atom : term.atoms) {
      if (atom.kind == Dim::AtomKind::kMin) minima.push_back(atom);
      for (const Dim& argument : atom.args) ListMinima(argument, minima);
    }
  }
}

}  // namespace

Dim SizeSolver::Declare(const std::string& name) {
  order_.try_emplace(name, static_cast<int>(order_.size()));
  taken_.try_emplace(name);
  visible_.insert(name);
  return Resolve(Dim::Symbol(name));
}

Dim SizeSolver::Fresh(const std::string& stem) {
  std::string name = stem;
  while (taken_.contains(name) || name == kDrawSymbol || name == kSeedSymbol)
    name = stem + "." + std::to_string(++taken_[stem]);
  fresh_.insert(name);
  return Declare(name);
}

Dim SizeSolver::FreshDeficit(const std::string& stem) {
  Dim deficit = Fresh(stem + ".deficit");
  if (deficit.AsSymbol() != nullptr) deficits_.insert(*deficit.AsSymbol());
  return deficit;
}

Dim SizeSolver::FreshFromOne(const std::string& stem) {
  Dim extent = Fresh(stem);
  if (IsFresh(extent)) from_one_.insert(*extent.AsSymbol());
  return extent;
}

void SizeSolver::StartRound() { StartRoundWithin({}); }

void SizeSolver::StartRoundWithin(const SizeSolver& outer) {
  visible_ = outer.visible_;
  taken_ = outer.taken_;
  inner_ranges_.clear();
}

void SizeSolver::NoteInner(const SizeSolver& inner) {
  for (const auto& [name, range] : inner.AllRanges()) {
    if (inner.taken_.contains(name) && !taken_.contains(name))
      inner_ranges_[name] = range;
  }
  taken_ = inner.taken_;
}

void SizeSolver::NoteMeasured(const std::string& input, Signs signs) {
  if (measured_.emplace(input, signs).second) ++facts_;
}

bool SizeSolver::CanSee(const Dim& dim) const {
  return std::ranges::includes(visible_, dim.Symbols());
}

SymbolRanges SizeSolver::AllRanges() const {
  SymbolRanges all = inner_ranges_;
  all.insert(ranges_.begin(), ranges_.end());
  return all;
}

Dim SizeSolver::Resolve(const Dim& dim) const {
  return Unclamped(dim.Substitute(solved_).Simplify(ranges_));
}

Dim SizeSolver::Unclamped(const Dim& dim) const {
  if (unclamped_.empty()) return dim;
  return DropLimits(dim, unclamped_).Simplify(ranges_);
}

bool SizeSolver::UnclampIfZero(const Dim& zero,
                               const std::map<std::string, int>& sides) {
  if (sides.empty() || DropLimits(zero, sides).Simplify(ranges_) != 0)
    return false;
  unclamped_.insert(sides.begin(), sides.end());
  ++facts_;
  return true;
}

// No range says that a sum stays within a table. A slice of the table says it,
// once it is no longer clamped: its bounds are checked when inputs bind.
bool SizeSolver::Unclamp(const Dim& zero) {
  std::vector<Dim::Atom> minima;
  ListMinima(zero, minima);
  std::map<std::string, int> sides;
  for (const Dim::Atom& atom : minima) {
    if (atom.args[0].is_constant() || atom.args[1].is_constant())
      sides[atom.text] = atom.args[0].is_constant() ? 1 : 0;
  }
  return UnclampIfZero(zero, sides);
}

// Likewise for an axis whose extent is a size too. x[i : i + n] has two minima,
// which have that extent in common.
bool SizeSolver::UnclampAxis(const Dim& zero) {
  std::vector<Dim::Atom> minima;
  ListMinima(zero, minima);
  for (const Dim::Atom& first : minima) {
    for (const Dim& extent : first.args) {
      std::map<std::string, int> sides;
      for (const Dim::Atom& atom : minima) {
        if (atom.args[0] == extent || atom.args[1] == extent)
          sides[atom.text] = atom.args[0] == extent ? 1 : 0;
      }
      if (UnclampIfZero(zero, sides)) return true;
    }
  }
  return false;
}

bool SizeSolver::Eliminate(const Dim& zero) {
  std::optional<std::pair<std::string, Dim>> best;
  for (const std::string& name : zero.Symbols()) {
    for (const int sign : {1, -1}) {
      const Dim value = Dim::Symbol(name) + zero * sign;
      if (value.Uses(name) || !ProveLessEqual(0, value, ranges_)) continue;
      // A size cannot wait for one that a later op gives.
      if (std::ranges::any_of(value.Symbols(), [&](const std::string& other) {
            return fresh_.contains(other) && order_[other] > order_[name];
          }))
        continue;
      if (!best || order_[name] > order_[best->first]) best = {name, value};
    }
  }
  if (best) Solve(best->first, best->second);
  return best.has_value();
}

void SizeSolver::Solve(const std::string& name, const Dim& value) {
  for (auto& [other, known] : solved_)
    known = known.Substitute({{name, value}});
  solved_.emplace(name, value);
  ranges_.erase(name);
  ++facts_;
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

bool SizeSolver::Explain(const Dim& zero) {
  return zero == 0 || Narrow(zero) || Unclamp(zero) || Eliminate(zero) ||
         UnclampAxis(zero);
}

bool SizeSolver::WithoutDeficits(const Dim& zero,
                                 bool (SizeSolver::*explain)(const Dim&)) {
  std::set<std::string> names = zero.Symbols();
  std::erase_if(names,
                [&](const auto& name) { return !deficits_.contains(name); });
  if (names.empty()) return false;
  SizeSolver trial = *this;
  for (const std::string& name : names) trial.Solve(name, 0);
  if (!(trial.*explain)(trial.Resolve(zero))) return false;
  *this = std::move(trial);
  return true;
}

bool SizeSolver::AssumeEqual(const Dim& a, const Dim& b) {
  const Dim zero = Resolve(a - b);
  if (zero == 0) return true;
  if (!zero.valid() || !zero.Bounds(ranges_).Contains(0)) return false;
  // What neither explains is left to the check when inputs bind.
  if (!WithoutDeficits(zero, &SizeSolver::Explain)) Explain(zero);
  return true;
}

bool SizeSolver::AssumeOne(const Dim& dim) {
  const Dim resolved = Resolve(dim);
  const SymbolRanges positive = WithPositiveSymbols(resolved, ranges_);
  if (resolved.Simplify(positive) != 1) return false;
  Adopt(positive);
  return true;
}

bool SizeSolver::AssumeOneEntry(const Dim& dim) {
  const Dim zero = Resolve(dim - 1);
  const bool from_data = std::ranges::any_of(
      zero.Symbols(), [&](const auto& name) { return fresh_.contains(name); });
  return from_data &&
         (WithoutDeficits(zero, &SizeSolver::UnclampAxis) || UnclampAxis(zero));
}

bool SizeSolver::AssumeHolds(const Dim& condition, bool value) {
  const std::set<std::string> names = condition.Symbols();
  if (names.size() != 1) return false;
  const Range whole = Dim::Symbol(*names.begin()).Bounds(ranges_);
  for (const Range& range : {Range{1, whole.max}, {2, whole.max}, {1, 1}}) {
    SymbolRanges narrowed = ranges_;
    narrowed[*names.begin()] = range;
    if (range.min > range.max || !whole.Contains(range) ||
        condition.Bounds(narrowed) != Range{value ? 1 : 0, value ? 1 : 0})
      continue;
    Adopt(narrowed);
    return true;
  }
  return false;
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
