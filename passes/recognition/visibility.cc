#include "graft/passes/recognition/visibility.h"

#include <algorithm>
#include <cmath>

namespace graft::recognition {
namespace {

// They bound the work for one site.
constexpr int kMaxConditions = 48;
constexpr size_t kMaxMasks = 16;
// Kernels hold positions in 32 bits.
constexpr Range kEdges = {INT32_MIN + 1, INT32_MAX};

struct Hiding {
  Expr condition = 0;
  double fill = 0;
};

// The conditions without which `scores` is a constant, the simplest first.
std::vector<Hiding> FindHidings(Formula& f, Expr scores) {
  std::vector<Hiding> found;
  int tried = 0;
  for (const Expr x : f.TermsOf(scores)) {
    if (f[x].type != DType::kBool || f[x].scored || f[x].cases > 0 ||
        f[x].Is(Fn::kNot) || ++tried > kMaxConditions)
      continue;
    for (const Expr condition : {x, f.Not(x)}) {
      // The parts of a conjunction have their own turn.
      if (f[condition].Is(Fn::kAnd)) continue;
      if (const std::optional<double> fill =
              f.AsNumber(f.Assume(scores, f.Not(condition))))
        found.push_back({condition, *fill});
    }
  }
  return found;
}

// A test of key - query, as `key - query <= edge` or `>= edge`.
std::optional<Dim> AsEdge(const Formula& f, const IndexSpace& space,
                          const Positions& positions, Expr test,
                          int64_t slope) {
  if (f[test].form != Form::kTest) return std::nullopt;
  const std::optional<Diagonal> line =
      AsDiagonal(space, positions, f[test].index);
  if (!line || line->slope != slope || !line->rest.steps.empty() ||
      !kEdges.Contains(space.Bounds(line->rest)))
    return std::nullopt;
  return line->rest.offset * -slope;
}

// The `length` of key < length.
std::optional<Dim> AsLength(const Formula& f, const IndexSpace& space,
                            const Positions& positions, Expr test) {
  const std::optional<Dim> last =
      AsEdge(f, space, {{}, positions.keys}, test, -1);
  return last ? std::optional(*last + 1) : std::nullopt;
}

bool TakeLowerEdge(const Formula& f, const IndexSpace& space,
                   const Positions& positions, Expr condition, KeyBand& band) {
  std::optional<Dim> lower = AsEdge(f, space, positions, condition, 1);
  std::optional<Dim> prefix = 0;
  for (size_t side = 0; side < 2 && !lower && f[condition].Is(Fn::kOr);
       ++side) {
    lower = AsEdge(f, space, positions, f[condition].of[side], 1);
    prefix = AsLength(f, space, positions, f[condition].of[1 - side]);
  }
  if (band.lower || !lower || !prefix || !prefix->is_constant() ||
      prefix->offset() < 0)
    return false;
  const Dim width = band.upper.value_or(*lower) - *lower;
  if (!width.is_constant() || !Range{0, INT32_MAX - 1}.Contains(width.offset()))
    return false;
  band.lower = lower;
  band.prefix = prefix->offset();
  return true;
}

}  // namespace

Masks PeelMasks(Formula& f, Expr scores) {
  Masks masks{.shown = scores};
  while (masks.hard.size() + masks.soft.size() < kMaxMasks) {
    std::vector<Hiding> found = FindHidings(f, masks.shown);
    // Once a fill is chosen, what has another one is left inside it.
    std::erase_if(found, [&](const Hiding& hiding) {
      return masks.soft.empty() ? std::isnan(hiding.fill)
                                : hiding.fill != masks.fill;
    });
    if (found.empty()) break;
    const Hiding lowest = *std::ranges::min_element(found, {}, &Hiding::fill);
    masks.fill = lowest.fill;
    (lowest.fill == -kInfinity ? masks.hard : masks.soft)
        .push_back(lowest.condition);
    masks.shown = f.Assume(masks.shown, lowest.condition);
  }
  return masks;
}

std::optional<Diagonal> AsDiagonal(const IndexSpace& space,
                                   const Positions& positions,
                                   const Affine& index) {
  if (positions.keys.empty()) return std::nullopt;
  const Dim slope = index.StepOf(positions.keys.back());
  const Affine rest = index - (space.Position(positions.keys) -
                               space.Position(positions.queries)) *
                                  slope;
  if (!rest.valid() ||
      (rest.vars() & (SetOf(positions.keys) | SetOf(positions.queries))) != 0)
    return std::nullopt;
  return Diagonal{slope, rest};
}

Vars FindQueries(const Formula& f, const IndexSpace& space, Expr x,
                 const Vars& keys, VarSet candidates) {
  if (keys.empty()) return {};
  for (const Form form : {Form::kTest, Form::kIndex}) {
    for (const Expr at : f.TermsOf(x)) {
      const Affine& index = f[at].index;
      const Dim slope = index.StepOf(keys.back());
      if (f[at].form != form || slope == 0) continue;
      Affine position;
      Vars used;
      for (const auto& [var, step] : index.steps) {
        if ((SetOf({var}) & candidates) == 0) continue;
        position.steps[var] = DivideExactly(step * -1, slope).value_or(0);
        used.push_back(var);
      }
      const std::optional<Vars> digits =
          space.Digits(position, space.Extent(used));
      if (digits && !digits->empty()) return *digits;
    }
  }
  return {};
}

bool KeyBand::NeverEmpty(const IndexSpace& space,
                         const Positions& positions) const {
  const Affine query = space.Position(positions.queries);
  const auto below = [&](const Affine& key, const Dim& end) {
    return space.NonNegative(key * -1 + (end - 1));
  };
  const auto is_live = [&](const Affine& key) {
    return below(key, space.Extent(positions.keys)) &&
           (!length || below(key, *length));
  };
  return rest.empty() && (!upper || space.NonNegative({*upper})) &&
         (!length || below({}, *length)) &&
         (!lower || prefix > 0 || is_live(query + *lower));
}

KeyBand FindKeyBand(const Formula& f, const IndexSpace& space,
                    const Positions& positions,
                    const std::vector<Expr>& conditions) {
  KeyBand band;
  const auto tighten = [&](std::optional<Dim>& bound, const Dim& other) {
    bound = space.Simplify(Min(bound.value_or(other), other));
  };
  for (const Expr condition : conditions) {
    if (const auto upper = AsEdge(f, space, positions, condition, -1)) {
      tighten(band.upper, *upper);
    } else if (const auto length = AsLength(f, space, positions, condition)) {
      tighten(band.length, *length);
    } else {
      band.rest.push_back(condition);
    }
  }
  std::erase_if(band.rest, [&](Expr condition) {
    return TakeLowerEdge(f, space, positions, condition, band);
  });
  return band;
}

std::optional<Expr> AsKeyCount(Formula& f, const IndexSpace& space,
                               const Vars& keys, Expr condition) {
  const Term& term = f[condition];
  if (keys.empty() || (!term.Is(Fn::kLt) && !term.Is(Fn::kLe)) ||
      f[term.of[0]].form != Form::kIndex)
    return std::nullopt;
  // key + shift < limit
  const Affine shift = f[term.of[0]].index - space.Position(keys) +
                       Dim(term.Is(Fn::kLe) ? -1 : 0);
  if (((shift.vars() | f[term.of[1]].vars) & SetOf(keys)) != 0)
    return std::nullopt;
  const Expr none = f.Index(shift);
  const Expr limit = f.Apply(Fn::kMin, {f.CastTo(term.of[1], DType::kI64),
                                        f.Index(shift + space.Extent(keys))});
  return f.Apply(Fn::kSub, {f.Apply(Fn::kMax, {limit, none}), none});
}

}  // namespace graft::recognition
