// The algebra of terms. Floats are never reordered. Two rules take a score to
// be finite and of ordinary size: a swamping fill absorbs it, and a clamp to
// such a fill leaves it alone.
#include <algorithm>
#include <cmath>

#include "graft/ir/known_values.h"
#include "graft/passes/recognition/formula.h"

namespace graft::recognition {
namespace {

// The most combinations of constants that an op is worked out for.
constexpr int kMaxCases = 8;

bool Commutes(Fn fn) {
  return fn == Fn::kAdd || fn == Fn::kMul || fn == Fn::kMin || fn == Fn::kMax ||
         fn == Fn::kEq || fn == Fn::kAnd || fn == Fn::kOr || fn == Fn::kXor;
}

}  // namespace

bool Formula::NonNegative(const Affine& index) const {
  return space_.NonNegative(index) ||
         std::any_of(facts_.begin(), facts_.end(), [&](const Affine& fact) {
           // Twice a fact decides abs(i), the maximum of i and -i.
           return space_.NonNegative(index - fact) || index == fact * 2;
         });
}

Expr Formula::Test(const Affine& index) {
  if (NonNegative(index)) return Bool(true);
  if (NonNegative(index * -1 + Dim(-1))) return Bool(false);
  return Intern({.form = Form::kTest, .type = DType::kBool, .index = index});
}

// Nothing if the arithmetic that gave `index` might wrap in `type`.
std::optional<Expr> Formula::IndexIfFits(const Affine& index, DType type) {
  constexpr int64_t kLimit = int64_t{1} << 61;
  const Range held = {std::max(LeastOf(type), -kLimit),
                      std::min(GreatestOf(type), kLimit - 1)};
  if (!index.valid() || !held.Contains(space_.Bounds(index)))
    return std::nullopt;
  return Index(index, type);
}

std::optional<Expr> Formula::Fold(const Op& op, DType type,
                                  const std::vector<Expr>& of) {
  std::vector<KnownTensor> values;
  for (const Expr operand : of) {
    const Term& term = terms_[operand];
    if (term.cases != 1) return std::nullopt;
    const Dim integer = term.type == DType::kBool
                            ? Dim(static_cast<int64_t>(term.number))
                            : term.index.offset;
    values.push_back({term.type, {}, {{integer, term.number}}});
  }
  std::vector<const KnownTensor*> operands;
  operands.reserve(values.size());
  for (const KnownTensor& value : values) operands.push_back(&value);
  const std::optional<KnownTensor> known =
      EvaluateKnown({.op = op, .types = {{type, {}}}}, operands, {});
  if (!known) return std::nullopt;
  const KnownElement& result = known->elements[0];
  if (IsInteger(type)) return Index({result.integer}, type);
  return type == DType::kBool ? Bool(result.integer != 0)
                              : Number(type, result.real);
}

// An op on selections among constants is a selection among its results.
std::optional<Expr> Formula::Distribute(const std::vector<Expr>& of,
                                        const Maker& make) {
  int cases = 1;
  for (const Expr operand : of) cases *= terms_[operand].cases;
  if (cases < 2 || cases > kMaxCases) return std::nullopt;
  const size_t split = terms_[of[0]].cases > 1 ? 0 : 1;
  const Term& choice = terms_[of[split]];
  const auto with = [&](Expr chosen) {
    std::vector<Expr> operands = of;
    operands[split] = chosen;
    return make(std::move(operands));
  };
  const Expr then = with(choice.of[1]);
  return Select(choice.of[0], then, with(choice.of[2]));
}

Expr Formula::CastTo(Expr x, DType type) {
  const Term& term = terms_[x];
  if (term.type == type) return x;
  if (term.type == DType::kBool) return Where(x, Number(type, 1), 0);
  if (type == DType::kBool) return Apply(Fn::kNe, {x, Number(term.type, 0)});
  std::optional<Expr> simpler = Fold(Cast{type}, type, {x});
  if (!simpler) {
    simpler = Distribute(
        {x}, [&](const std::vector<Expr>& of) { return CastTo(of[0], type); });
  }
  if (!simpler && term.form == Form::kIndex && IsInteger(type))
    simpler = IndexIfFits(term.index, type);
  return simpler ? *simpler
                 : Intern({.form = Form::kCast, .type = type, .of = {x}});
}

// Negations sink to the leaves, so a condition has one form however often it
// was inverted.
Expr Formula::Not(Expr x) {
  if (const auto found = negations_.find(x); found != negations_.end())
    return found->second;
  const Term& term = terms_[x];
  Expr result = 0;
  if (term.form == Form::kNumber) {
    result = Bool(term.number == 0);
  } else if (term.form == Form::kTest) {
    result = Intern({.form = Form::kTest,
                     .type = DType::kBool,
                     .index = term.index * -1 + Dim(-1)});
  } else if (term.Is(Fn::kAnd) || term.Is(Fn::kOr)) {
    const Expr first = Not(term.of[0]);
    const Expr second = Not(term.of[1]);
    result = Plain(term.Is(Fn::kAnd) ? Fn::kOr : Fn::kAnd,
                   {std::min(first, second), std::max(first, second)});
  } else if ((term.Is(Fn::kLt) || term.Is(Fn::kLe)) &&
             IsInteger(terms_[term.of[0]].type)) {
    result =
        Plain(term.Is(Fn::kLt) ? Fn::kLe : Fn::kLt, {term.of[1], term.of[0]});
  } else {
    result = Plain(Fn::kNot, {x});
  }
  negations_[result] = x;
  return negations_[x] = result;
}

Expr Formula::Select(Expr condition, Expr then, Expr otherwise) {
  if (const std::optional<double> known = AsNumber(condition))
    return *known != 0 ? then : otherwise;
  if (then == otherwise) return then;
  if (terms_[then].type != DType::kBool)
    return Plain(Fn::kSelect, {condition, then, otherwise});
  if (AsNumber(then) == 1.0) return Apply(Fn::kOr, {condition, otherwise});
  if (AsNumber(otherwise) == 1.0) return Apply(Fn::kOr, {Not(condition), then});
  const Expr first = Apply(Fn::kAnd, {condition, then});
  return Apply(Fn::kOr, {first, Apply(Fn::kAnd, {Not(condition), otherwise})});
}

std::optional<Expr> Formula::SimplifyLogic(Fn fn, Expr a, Expr b) {
  const std::optional<double> known = AsNumber(b);
  if (fn == Fn::kEq || fn == Fn::kXor) {
    if (!known) return std::nullopt;
    return (*known != 0) == (fn == Fn::kEq) ? a : Not(a);
  }
  if (a == b) return a;
  if (known) return (*known != 0) == (fn == Fn::kAnd) ? a : b;
  return Not(a) == b ? std::optional(Bool(fn == Fn::kOr)) : std::nullopt;
}

// Both operands are affine. Of a unary op they are the same.
std::optional<Expr> Formula::SimplifyIndices(Fn fn, Expr a, Expr b) {
  const Affine& x = terms_[a].index;
  const Affine& y = terms_[b].index;
  const DType type = terms_[a].type;
  const Affine gap = y - x;
  if (!gap.valid() || !IndexIfFits(gap, DType::kI64)) return std::nullopt;
  switch (fn) {
    case Fn::kNeg:
      return IndexIfFits(x * -1, type);
    case Fn::kAbs: {
      const std::optional<Expr> negated = IndexIfFits(x * -1, type);
      return negated ? std::optional(Apply(Fn::kMax, {a, *negated})) : negated;
    }
    case Fn::kAdd:
      return IndexIfFits(x + y, type);
    case Fn::kSub:
      return IndexIfFits(x - y, type);
    case Fn::kMul:
      if (!x.steps.empty() && !y.steps.empty()) return std::nullopt;
      return IndexIfFits(x.steps.empty() ? y * x.offset : x * y.offset, type);
    case Fn::kMin:
    case Fn::kMax:
      if (NonNegative(gap)) return fn == Fn::kMin ? a : b;
      if (NonNegative(x - y)) return fn == Fn::kMin ? b : a;
      return std::nullopt;
    case Fn::kLe:
      return Test(gap);
    case Fn::kLt:
      return Test(gap + Dim(-1));
    case Fn::kEq: {
      const Expr at_most = Test(gap);
      return Apply(Fn::kAnd, {at_most, Test(x - y)});
    }
    default:
      return std::nullopt;
  }
}

std::optional<Expr> Formula::SimplifyComparison(Fn fn, Expr a, Expr b) {
  if (fn == Fn::kEq) {
    if (!IsFloat(terms_[a].type)) return std::nullopt;
    if (a == b) return Not(Apply(Fn::kIsNan, {a}));
    if (!std::isinf(AsNumber(b).value_or(0))) return std::nullopt;
    const Interval range = Bounds(a);
    const bool fraction = range.min >= -1 && range.max <= 1;
    return fraction ? std::optional(Bool(false)) : std::nullopt;
  }
  // |i| < n, as two tests.
  for (const size_t side : {0, 1}) {
    const Term& extreme = terms_[side == 0 ? a : b];
    if ((!extreme.Is(Fn::kMin) && !extreme.Is(Fn::kMax)) ||
        terms_[extreme.of[0]].form != Form::kIndex ||
        terms_[extreme.of[1]].form != Form::kIndex)
      continue;
    std::vector<Expr> tests = extreme.of;
    for (Expr& part : tests)
      part = Apply(fn, {side == 0 ? part : a, side == 0 ? b : part});
    return Apply(extreme.Is(Fn::kMax) == (side == 0) ? Fn::kAnd : Fn::kOr,
                 tests);
  }
  return std::nullopt;
}

// A negative fill times a mask leaves a choice between 0 and -0.
bool Formula::IsZero(Expr x) const {
  const Term& term = terms_[x];
  return term.Is(Fn::kSelect) ? IsZero(term.of[1]) && IsZero(term.of[2])
                              : AsNumber(x) == 0.0;
}

std::optional<Expr> Formula::SimplifyArithmetic(Fn fn, Expr a, Expr b) {
  const DType type = terms_[a].type;
  if (fn == Fn::kAdd && terms_[b].Is(Fn::kNeg))
    return Apply(Fn::kSub, {a, terms_[b].of[0]});
  if (fn == Fn::kAdd && terms_[a].Is(Fn::kNeg) && terms_[b].cases != 1)
    return Apply(Fn::kSub, {b, terms_[a].of[0]});
  for (const auto& [x, fills] : {std::pair(a, b), std::pair(b, a)}) {
    if (fn != Fn::kAdd || !IsFloat(type) || terms_[fills].cases == 0) continue;
    if (Swamps(Bounds(fills).max, type) && IsOrdinary(x)) return fills;
    if (IsZero(fills)) return x;
  }
  const std::optional<double> known = AsNumber(b);
  if (!known) return std::nullopt;
  if ((fn == Fn::kAdd || fn == Fn::kSub) && *known == 0) return a;
  if ((fn == Fn::kMul || fn == Fn::kDiv) && *known == 1) return a;
  if (!IsFloat(type)) return std::nullopt;
  if (fn == Fn::kSub) return Apply(Fn::kAdd, {a, Number(type, -*known)});
  if (fn == Fn::kAdd && *known == -kInfinity) return b;
  if ((fn == Fn::kMax || fn == Fn::kMin) &&
      Swamps(fn == Fn::kMax ? *known : -*known, type) && IsOrdinary(a))
    return a;
  return std::nullopt;
}

Expr Formula::Apply(Fn fn, std::vector<Expr> of) {
  if (fn == Fn::kSelect) return Select(of[0], of[1], of[2]);
  if (fn == Fn::kNot) return Not(of[0]);
  if (fn == Fn::kNe) return Not(Apply(Fn::kEq, of));
  if (fn == Fn::kGt || fn == Fn::kGe)
    return Apply(fn == Fn::kGt ? Fn::kLt : Fn::kLe, {of[1], of[0]});
  // A constant goes last.
  const auto rank = [&](Expr x) { return std::pair(terms_[x].cases == 1, x); };
  if (Commutes(fn) && rank(of[1]) < rank(of[0])) std::swap(of[0], of[1]);
  const Expr a = of[0];
  const Expr b = of.back();
  const DType type = terms_[a].type;
  std::optional<Expr> simpler =
      Fold(Elementwise{fn},
           IsComparison(fn) || fn == Fn::kIsNan ? DType::kBool : type, of);
  if (simpler) return *simpler;
  simpler = Distribute(of, [&](std::vector<Expr> operands) {
    return Apply(fn, std::move(operands));
  });
  if (simpler) return *simpler;
  if (type == DType::kBool) {
    simpler = SimplifyLogic(fn, a, b);
  } else if (terms_[a].form == Form::kIndex && terms_[b].form == Form::kIndex) {
    simpler = SimplifyIndices(fn, a, b);
  } else if (IsComparison(fn)) {
    simpler = SimplifyComparison(fn, a, b);
  } else if (of.size() == 2) {
    simpler = SimplifyArithmetic(fn, a, b);
  }
  return simpler ? *simpler : Plain(fn, std::move(of));
}

}  // namespace graft::recognition
