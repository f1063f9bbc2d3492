#include "graft/passes/recognition/index_space.h"

#include <algorithm>
#include <limits>

namespace graft::recognition {
namespace {

// Leaves room in a VarSet for the variables that every match needs.
constexpr size_t kMaxOptionalVars = 48;

}  // namespace

VarSet SetOf(const Vars& vars) {
  VarSet set = 0;
  for (const Var var : vars) set |= VarSet{1} << var;
  return set;
}

Vars Flatten(const Axes& axes) {
  Vars all;
  for (const Vars& axis : axes) all.insert(all.end(), axis.begin(), axis.end());
  return all;
}

Vars Among(const Vars& vars, VarSet set) {
  Vars kept;
  for (const Var var : vars) {
    if ((set >> var & 1) != 0) kept.push_back(var);
  }
  return kept;
}

Axes Only(Axes axes, VarSet set) {
  for (Vars& axis : axes) axis = Among(axis, set);
  return axes;
}

Axes ThinOut(Axes axes, VarSet set) {
  for (Vars& axis : axes) {
    if ((SetOf(axis) & set) == 0) axis.clear();
  }
  return axes;
}

bool Affine::valid() const {
  return offset.valid() &&
         std::all_of(steps.begin(), steps.end(),
                     [](const auto& entry) { return entry.second.valid(); });
}

VarSet Affine::vars() const {
  VarSet set = 0;
  for (const auto& [var, step] : steps) set |= VarSet{1} << var;
  return set;
}

Dim Affine::StepOf(Var var) const {
  const auto found = steps.find(var);
  return found == steps.end() ? Dim(0) : found->second;
}

Affine Affine::operator+(const Affine& other) const {
  Affine sum{offset + other.offset, steps};
  for (const auto& [var, step] : other.steps) {
    Dim& own = sum.steps[var];
    own = own + step;
    if (own == 0) sum.steps.erase(var);
  }
  return sum;
}

Affine Affine::operator*(const Dim& size) const {
  if (size == 0) return {};
  Affine product{offset == 0 ? offset : offset * size, steps};
  for (auto& [var, step] : product.steps) step = step * size;
  return product;
}

Var IndexSpace::NewVar(const Dim& extent) {
  if (!allows_empty_) KnowPositive(extent);
  entries_.push_back({Known(extent), {}});
  return static_cast<Var>(entries_.size() - 1);
}

bool IndexSpace::has_room() const { return entries_.size() < kMaxOptionalVars; }

Vars IndexSpace::Axis(int owner, int number, const Dim& extent) {
  if (extent == 1) return {};
  const auto [entry, added] =
      named_.try_emplace({owner, number, extent.ToString()});
  if (added) entry->second = NewVar(extent);
  return Leaves(entry->second);
}

bool IndexSpace::AllowEmptyAxes() {
  if (allows_empty_) return false;
  IndexSpace fresh(*ranges_);
  fresh.allows_empty_ = true;
  fresh.revision_ = revision_ + 1;
  *this = std::move(fresh);
  return true;
}

Vars IndexSpace::Leaves(Var var) const {
  const Vars& parts = entries_[var].parts;
  return parts.empty() ? Vars{var}
                       : Flatten({Leaves(parts[0]), Leaves(parts[1])});
}

Dim IndexSpace::Extent(const Vars& vars) const {
  Dim extent = 1;
  for (const Var var : vars) extent = extent * entries_[var].extent;
  return extent;
}

Affine IndexSpace::Position(const Vars& vars) const {
  Affine position;
  Dim step = 1;
  for (auto var = vars.rbegin(); var != vars.rend(); ++var) {
    position.steps[*var] = step;
    step = step * entries_[*var].extent;
  }
  return position;
}

Affine IndexSpace::InLeaves(const Affine& index) const {
  Affine result = index;
  for (const auto& [var, step] : index.steps) {
    if (entries_[var].parts.empty()) continue;
    result.steps.erase(var);
    result = result + Position(Leaves(var)) * step;
  }
  return result;
}

std::optional<Vars> IndexSpace::Digits(const Affine& index,
                                       const Dim& extent) const {
  if (index.offset != 0) return std::nullopt;
  std::map<Var, Dim> rest = index.steps;
  Vars digits;
  Dim step = 1;
  while (!rest.empty()) {
    const auto next =
        std::find_if(rest.begin(), rest.end(),
                     [&](const auto& entry) { return entry.second == step; });
    if (next == rest.end()) return std::nullopt;
    digits.insert(digits.begin(), next->first);
    step = step * entries_[next->first].extent;
    rest.erase(next);
  }
  return step == Known(extent) ? std::optional(digits) : std::nullopt;
}

// Splits a variable that straddles `divisor`.
bool IndexSpace::SplitAt(Var var, const Dim& step, const Dim& divisor) {
  const std::optional<Dim> minor = DivideExactly(divisor, step);
  if (!minor || !has_room() || !ProveLessEqual(0, *minor, facts_.ranges()))
    return false;
  const std::optional<Dim> major = DivideExactly(entries_[var].extent, *minor);
  if (!major || *major == 1) return false;
  const Vars parts = {NewVar(*major), NewVar(*minor)};
  entries_[var].parts = parts;
  ++revision_;
  return true;
}

std::optional<std::pair<Affine, Affine>> IndexSpace::Divide(
    const Affine& index, const Dim& divisor) {
  if (divisor == 0) return std::nullopt;
  Affine quotient;
  Affine remainder;
  for (const auto& [var, step] : InLeaves(index).steps) {
    if (const std::optional<Dim> whole = DivideExactly(step, divisor)) {
      quotient.steps[var] = *whole;
    } else if (SplitAt(var, step, divisor)) {
      return Divide(index, divisor);
    } else {
      remainder.steps[var] = step;
    }
  }
  quotient.offset = index.offset.is_constant() && divisor.is_constant()
                        ? FloorDiv(index.offset, divisor)
                        : DivideExactly(index.offset, divisor).value_or(0);
  remainder.offset = index.offset - quotient.offset * divisor;
  if (!Within(remainder, divisor)) return std::nullopt;
  return std::pair(quotient, remainder);
}

std::optional<Dim> IndexSpace::Lowest(const Affine& index) const {
  Dim lowest = index.offset;
  for (const auto& [var, step] : index.steps) {
    const Range range = step.Bounds(facts_.ranges());
    if (range.min >= 0) continue;
    if (range.max > 0) return std::nullopt;
    lowest = lowest + step * (entries_[var].extent - 1);
  }
  return lowest;
}

bool IndexSpace::NonNegative(const Affine& index) const {
  const std::optional<Dim> lowest = Lowest(index);
  return lowest && ProveLessEqual(0, *lowest, facts_.ranges());
}

bool IndexSpace::Within(const Affine& index, const Dim& extent) const {
  return NonNegative(index) && NonNegative(index * -1 + (Known(extent) - 1));
}

Range IndexSpace::Bounds(const Affine& index) const {
  const std::optional<Dim> lowest = Lowest(index);
  const std::optional<Dim> negated = Lowest(index * -1);
  if (!lowest || !negated) {
    return {std::numeric_limits<int64_t>::min(),
            std::numeric_limits<int64_t>::max()};
  }
  return {lowest->Bounds(facts_.ranges()).min,
          (*negated * -1).Bounds(facts_.ranges()).max};
}

Shape IndexSpace::Known(Shape shape) const {
  for (Dim& extent : shape) extent = Known(extent);
  return shape;
}

// If no extent of one is larger than the other's, they are equal.
void IndexSpace::LearnFromReshape(Shape a, Shape b) {
  std::erase(a, 1);
  std::erase(b, 1);
  const auto at_most = [&](const Dim& x, const Dim& y) {
    return facts_.AtMost(x, y);
  };
  if (!std::ranges::equal(a, b, at_most)) std::swap(a, b);
  if (!std::ranges::equal(a, b, at_most)) return;
  for (size_t axis = a.size(); axis-- > 0;) {
    if (Known(a[axis]) != Known(b[axis]) && facts_.KnowEqual(a[axis], b[axis]))
      ++revision_;
  }
  for (Entry& entry : entries_) entry.extent = Known(entry.extent);
}

Value IndexSpace::Arrange(Builder& builder, Value value, const Axes& from,
                          const Axes& to) const {
  const Vars have = Flatten(from);
  Shape split;
  for (const Var var : have) split.push_back(Extent({var}));
  std::vector<int64_t> order;
  Shape thin;
  Shape full;
  for (const Var var : Flatten(to)) {
    const auto found = std::find(have.begin(), have.end(), var);
    if (found != have.end()) order.push_back(found - have.begin());
    full.push_back(Extent({var}));
    thin.push_back(found != have.end() ? full.back() : 1);
  }
  if (order.size() != have.size() ||
      !std::is_sorted(order.begin(), order.end())) {
    value = builder.Add(Transpose{order}, {builder.ReshapeTo(value, split)});
  }
  if (thin != full)
    value = builder.Add(Broadcast{full}, {builder.ReshapeTo(value, thin)});
  Shape merged;
  for (const Vars& axis : to) merged.push_back(Extent(axis));
  return builder.ReshapeTo(value, merged);
}

}  // namespace graft::recognition
