// The values that a term can have.
#include <algorithm>
#include <cmath>

#include "graft/passes/recognition/formula.h"

namespace graft::recognition {
namespace {

constexpr Interval kAnything = {-kInfinity, kInfinity};
// Products of tensors are taken to be no larger.
constexpr double kLargestProduct = 1e15;
// In f32, adding the first to the second changes nothing.
constexpr double kLargestOrdinary = 1e22;
constexpr double kHighestSwampingFill = -1e30;
constexpr double kLowestF16 = -65504;

Interval Hull(std::initializer_list<double> values) {
  if (std::any_of(values.begin(), values.end(),
                  [](double x) { return std::isnan(x); }))
    return kAnything;
  return {std::min(values), std::max(values)};
}

Interval Times(Interval a, Interval b) {
  return Hull({a.min * b.min, a.min * b.max, a.max * b.min, a.max * b.max});
}

double Magnitude(Interval a) { return std::max(-a.min, a.max); }

Interval UnaryBounds(Fn fn, Interval a) {
  switch (fn) {
    case Fn::kExp:
      return {0, std::exp(a.max)};
    case Fn::kExpm1:
      return {-1, std::expm1(a.max)};
    case Fn::kLog:
      return Hull({std::log(a.min), std::log(a.max)});
    case Fn::kSqrt:
      return Hull({std::sqrt(std::max(a.min, 0.0)), std::sqrt(a.max)});
    case Fn::kTanh:
    case Fn::kErf:
    case Fn::kSin:
    case Fn::kCos:
      return {-1, 1};
    case Fn::kSigmoid:
      return {0, 1};
    case Fn::kFloor:
    case Fn::kCeil:
      return {std::floor(a.min), std::ceil(a.max)};
    case Fn::kNeg:
      return {-a.max, -a.min};
    case Fn::kAbs:
      return {0, Magnitude(a)};
    default:
      return kAnything;
  }
}

Interval BinaryBounds(Fn fn, Interval a, Interval b, bool integers) {
  switch (fn) {
    case Fn::kAdd:
      return Hull({a.min + b.min, a.max + b.max});
    case Fn::kSub:
      return Hull({a.min - b.max, a.max - b.min});
    case Fn::kMul:
      return Times(a, b);
    case Fn::kDiv:
      if (b.min <= 0 && b.max >= 0)
        return integers ? Interval{-Magnitude(a), Magnitude(a)} : kAnything;
      a = Hull({a.min / b.min, a.min / b.max, a.max / b.min, a.max / b.max});
      return integers ? Interval{std::trunc(a.min), std::trunc(a.max)} : a;
    case Fn::kRem: {
      const double most = std::max(Magnitude(b) - (integers ? 1 : 0), 0.0);
      return {a.min < 0 ? -most : 0, most};
    }
    case Fn::kMin:
      return {std::min(a.min, b.min), std::min(a.max, b.max)};
    case Fn::kMax:
      return {std::max(a.min, b.min), std::max(a.max, b.max)};
    case Fn::kSelect:
      return Hull({a.min, a.max, b.min, b.max});
    default:
      return kAnything;
  }
}

// f16 cannot hold a fill that is far from every score, so its lowest number
// stands for one.
Interval OfConstants(Interval range, DType type) {
  if (Swamps(range.min, type)) range.min = -kInfinity;
  return range;
}

}  // namespace

bool Swamps(double fill, DType type) {
  return fill <= (type == DType::kF16 ? kLowestF16 : kHighestSwampingFill);
}

Interval Formula::ReadBounds(const Term& term) {
  const Node& node = region_.node(term.tensor);
  if (const auto* constant = node.As<Constant>())
    return OfConstants(constants_.Extremes(constant->value), term.type);
  if (node.Is<Softmax>()) return {0, 1};
  return node.Is<MatMul>() && IsFloat(term.type)
             ? Interval{-kLargestProduct, kLargestProduct}
             : kAnything;
}

Interval Formula::ApplyBounds(const Term& term) {
  if (term.of.size() == 1) return UnaryBounds(term.fn, Bounds(term.of[0]));
  const Expr left = term.of.end()[-2];
  const Expr right = term.of.back();
  const Interval a = Bounds(left);
  const Interval b = Bounds(right);
  const Interval range = BinaryBounds(term.fn, a, b, IsInteger(term.type));
  // A score is as ordinary after a scale that is only known at run time.
  const bool scales = term.Is(Fn::kMul) || term.Is(Fn::kDiv);
  const auto is_scale = [&](Expr x) {
    return !terms_[x].scored && terms_[x].cases == 0;
  };
  if (scales && std::isinf(Magnitude(range))) {
    if (terms_[left].scored && is_scale(right))
      return {-Magnitude(a), Magnitude(a)};
    if (terms_[right].scored && is_scale(left) && term.Is(Fn::kMul))
      return {-Magnitude(b), Magnitude(b)};
  }
  return range;
}

Interval Formula::Bounds(Expr x) {
  const Term& term = terms_[x];
  if (term.type == DType::kBool) return {0, 1};
  if (const auto found = bounds_.find(x); found != bounds_.end())
    return found->second;
  Interval range = {-kLargestProduct, kLargestProduct};
  if (term.form == Form::kNumber) {
    range = OfConstants(Hull({term.number}), term.type);
  } else if (term.form == Form::kIndex) {
    const Range exact = space_.Bounds(term.index);
    range = {static_cast<double>(exact.min), static_cast<double>(exact.max)};
  } else if (term.form == Form::kRead) {
    range = ReadBounds(term);
  } else if (term.form == Form::kApply) {
    range = ApplyBounds(term);
  } else if (term.form == Form::kCast) {
    // Rounding moves a float a little, and NaN becomes the integer 0.
    range = Bounds(term.of[0]);
    if (IsFloat(terms_[term.of[0]].type) && IsInteger(term.type)) {
      const double most = Magnitude(range) * 2 + 1;
      range = {-most, most};
    }
  }
  if (IsInteger(term.type)) {
    // Beyond 2^53 a double does not tell whether an integer has wrapped.
    const auto least = static_cast<double>(LeastOf(term.type));
    const double limit = least + std::ldexp(1, TraitsOf(term.type).bits);
    if (range.min < least || range.max >= limit || Magnitude(range) > 0x1p53)
      range = {least, limit - 1};
  }
  return bounds_[x] = range;
}

bool Formula::IsOrdinary(Expr x) {
  return Magnitude(Bounds(x)) <= kLargestOrdinary;
}

}  // namespace graft::recognition
