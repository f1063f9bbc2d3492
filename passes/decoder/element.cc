#include "graft/passes/decoder/element.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "graft/ir/scalar_math.h"
#include "graft/ir/tensor.h"
#include "graft/passes/decoder/binding.h"

namespace graft::dependence {
namespace {

// The least fill of a mask, which is that of a model in f16.
constexpr double kLeastFill = 65504;
// Every whole number up to this one is an f32.
constexpr double kLargestWhole = 1 << 24;

// Whether positions and their sums are exact in it.
bool HoldsPositions(DType dtype) {
  return SizeOf(dtype) >= 4 && !IsUnsigned(dtype);
}

Element Rounded(double number, DType dtype) {
  // Integers wrap where a double would saturate.
  if (IsInteger(dtype) && (number < static_cast<double>(LeastOf(dtype)) ||
                           number > static_cast<double>(GreatestOf(dtype))))
    return {};
  return Element::Number(
      Tensor::FromDoubles(DType::kF64, {}, {number}).Cast(dtype).GetDouble(0));
}

Element Fold(Fn fn, std::span<const Element> operands, DType dtype) {
  if (IsBitwise(fn)) return {};
  std::array<double, 3> x = {};
  std::ranges::transform(operands, x.begin(),
                         [](const Element& e) { return *e.number; });
  if (IsInteger(dtype) && x[1] == 0 && (fn == Fn::kDiv || fn == Fn::kRem))
    return Element::Number(0);
  double result = 0;
  VisitScalarFunction<double>(
      fn, [&](auto function) { result = function(x[0], x[1], x[2]); });
  // Integers wrap where a double would round.
  if (IsInteger(dtype) && std::abs(result) > kLargestWhole) return {};
  return Rounded(result, dtype);
}

Element Compare(Fn fn, const Dim& gap, const Computation& at) {
  const auto nowhere = [&](const Dim& negative) {
    return at.where.NonNegative(negative);
  };
  const bool never_less = nowhere(gap);
  const bool never_more = nowhere(gap * -1);
  const bool never_equal = nowhere(gap - 1) || nowhere(gap * -1 - 1);
  std::array<bool, 2> outcomes = {};
  for (const auto& [sign, never] :
       {std::pair(-1, never_less), {0, never_equal}, {1, never_more}}) {
    if (never) continue;
    VisitScalarFunction<int64_t>(
        fn, [&, x = sign](auto test) { outcomes[test(x, 0, 0) != 0] = true; });
  }
  if (outcomes[0] != outcomes[1]) return Element::Number(outcomes[1] ? 1 : 0);
  return Element::Integer(gap).Inexact(at.node);
}

std::optional<Element> OfIntegers(Fn fn, const Dim& a, const Dim& b,
                                  const Computation& at) {
  if (IsComparison(fn)) return Compare(fn, a - b, at);
  std::optional<Dim> result;
  if (fn == Fn::kAdd) result = a + b;
  if (fn == Fn::kSub) result = a - b;
  if (fn == Fn::kMul) result = a * b;
  if (fn == Fn::kNeg) result = a * -1;
  if ((fn == Fn::kDiv || fn == Fn::kRem) && IsInteger(at.result) &&
      b.is_constant() && b.offset() > 0 && at.where.NonNegative(a))
    result = fn == Fn::kDiv ? FloorDiv(a, b) : a - FloorDiv(a, b) * b;
  if (fn == Fn::kMin || fn == Fn::kMax) {
    const bool least = fn == Fn::kMin;
    if (at.where.NonNegative(b - a)) {
      result = least ? a : b;
    } else if (at.where.NonNegative(a - b)) {
      result = least ? b : a;
    } else {
      result = least ? Min(a, b) : Max(a, b);
    }
  }
  if (!result || !result->valid() || !HoldsPositions(at.result))
    return std::nullopt;
  return Element::Integer(*result);
}

// As in a softmax over keys that may all be hidden.
bool MayCancel(Fn fn, const Element& a, const Element& b) {
  return fn == Fn::kSub && a.magnitude.minus_infinity &&
         b.magnitude.minus_infinity;
}

// The result, if one operand settles it.
std::optional<double> Absorbed(Fn fn, const Element& a, const Element& b) {
  constexpr double kLowest = -std::numeric_limits<double>::infinity();
  const auto either = [&](double x) { return a.number == x || b.number == x; };
  if (a.is_nan() || b.is_nan()) {
    if (IsComparison(fn)) return fn == Fn::kNe ? 1 : 0;
    if (fn != Fn::kPow) return std::nan("");
  }
  if (fn == Fn::kAnd && either(0)) return 0;
  if (fn == Fn::kOr && either(1)) return 1;
  if (a.may_be_nan() || b.may_be_nan() || MayCancel(fn, a, b))
    return std::nullopt;
  if (fn == Fn::kMul && either(0)) return 0;
  if (fn == Fn::kDiv && a.number == 0) return 0;
  if ((fn == Fn::kAdd || fn == Fn::kMin) && either(kLowest)) return kLowest;
  if (fn == Fn::kSub && (a.number == kLowest || b.number == -kLowest))
    return kLowest;
  if (fn == Fn::kExp && a.magnitude.only_low()) return 0;
  return std::nullopt;
}

Magnitude OfSum(const Magnitude& a, const Magnitude& b) {
  const bool cancels = (a.low && b.high) || (a.high && b.low);
  return {a.low || b.low, cancels || (a.ordinary && b.ordinary),
          a.high || b.high, a.minus_infinity || b.minus_infinity};
}

Magnitude Scaled(const Magnitude& a, double factor) {
  if (!(std::abs(factor) < kLeastFill)) return Magnitude::Any() | a;
  const Magnitude result = factor < 0 ? -a : a;
  return std::abs(factor) < 1 ? result | Magnitude() : result;
}

Magnitude MagnitudeOf(Fn fn, const Element& a, const Element& b) {
  if (fn == Fn::kAdd) return OfSum(a.magnitude, b.magnitude);
  if (fn == Fn::kSub) return OfSum(a.magnitude, -b.magnitude);
  if (fn == Fn::kNeg) return -a.magnitude;
  if (fn == Fn::kMax) return Greater(a.magnitude, b.magnitude);
  if (fn == Fn::kMin) {
    Magnitude least = -Greater(-a.magnitude, -b.magnitude);
    least.minus_infinity = (a.magnitude | b.magnitude).minus_infinity;
    return least;
  }
  if (fn == Fn::kMul && a.number) return Scaled(b.magnitude, *a.number);
  if (fn == Fn::kMul && b.number) return Scaled(a.magnitude, *b.number);
  if (fn == Fn::kDiv && b.number) return Scaled(a.magnitude, 1 / *b.number);
  if (fn == Fn::kLog) return Magnitude::Any();
  const bool bounded = (fn >= Fn::kEq && fn <= Fn::kXor) || fn == Fn::kTanh ||
                       fn == Fn::kSin || fn == Fn::kCos || fn == Fn::kSigmoid ||
                       fn == Fn::kErf;
  const Magnitude both = a.magnitude | b.magnitude;
  return bounded || (!both.low && !both.high) ? Magnitude() : Magnitude::Any();
}

Element Choose(std::span<const Element> operands, int node) {
  if (operands[0].number) return operands[*operands[0].number != 0 ? 1 : 2];
  Element result = Either(operands[1], operands[2], node);
  if (!result.exact())
    result.influences.Add(operands[0].Inexact(node).influences);
  return result;
}

}  // namespace

const char* PositionSymbol(int slot) {
  return slot == 0 ? "#position0" : "#position1";
}

Dim Position(int slot) { return Dim::Symbol(PositionSymbol(slot)); }

Case Case::Numbered(int number) {
  if (number >= 9) return {.order = number == 9 ? -1 : 1};
  return {{static_cast<Place>(number / 3), static_cast<Place>(number % 3)}};
}

int Case::number() const {
  if (order != 0) return order < 0 ? 9 : 10;
  return 3 * static_cast<int>(places[0]) + static_cast<int>(places[1]);
}

// Rewrites the positions and the length in symbols that are free to take any
// value from 0 up.
bool Case::NonNegative(const Dim& value) const {
  if (value.is_constant()) return value.offset() >= 0;
  std::array positions = {Position(0), Position(1)};
  if (order != 0) {
    positions[order < 0 ? 1 : 0] = Position(0) + Position(1) + 1;
  } else if (places[0] == Place::kLive && places[1] == Place::kLive) {
    positions[1] = positions[0];
  }
  const int last = places[0] != Place::kLive || order < 0 ? 1 : 0;
  const Dim length = (places[last] == Place::kLive ? positions[last] : 0) +
                     Dim::Symbol(kLength) + 1;
  std::map<std::string, Dim> free = {{kLength, length}};
  for (const int slot : {0, 1}) {
    Dim& position = free[PositionSymbol(slot)] = positions[slot];
    if (places[slot] == Place::kPadding) position = position * -1 - 1;
    if (places[slot] == Place::kSpare) position = position + length;
  }
  return ProveLessEqual(0, value.Substitute(free), {});
}

void Influences::Add(Influence influence, int node) {
  if (!At(influence) || node < *At(influence)) At(influence) = node;
}

void Influences::Add(const Influences& others) {
  for (size_t i = 0; i < origins_.size(); ++i) {
    if (others.origins_[i]) Add(static_cast<Influence>(i), *others.origins_[i]);
  }
}

void Influences::AddOf(const Dim& value, int node) {
  if (value.is_constant()) return;
  for (const std::string& symbol : value.Symbols()) {
    if (symbol == kPad) {
      Add(Influence::kPadding, node);
    } else if (symbol == kLength) {
      Add(Influence::kLater, node);
    } else if (symbol == kPastSymbol) {
      Add(Influence::kSplit, node);
    } else if (symbol != PositionSymbol(0) && symbol != PositionSymbol(1) &&
               !symbol.starts_with(kRequestSize)) {
      Add(Influence::kOtherRows, node);
    }
  }
}

Magnitude Magnitude::Of(double number) {
  return {number <= -kLeastFill, !(std::abs(number) >= kLeastFill),
          number >= kLeastFill, number < 0 && std::isinf(number)};
}

Magnitude Greater(const Magnitude& a, const Magnitude& b) {
  return {a.low && b.low,
          (a.ordinary && (b.ordinary || b.low)) || (b.ordinary && a.low),
          a.high || b.high, a.minus_infinity && b.minus_infinity};
}

Element Element::Number(double number) {
  Element element{.number = number, .magnitude = Magnitude::Of(number)};
  if (std::abs(number) <= kLargestWhole && number == std::floor(number))
    element.integer = static_cast<int64_t>(number);
  return element;
}

Element Element::Integer(const Dim& integer) {
  Element element = integer.is_constant()
                        ? Number(static_cast<double>(integer.offset()))
                        : Element();
  element.integer = integer;
  return element;
}

bool Element::is_nan() const { return number && std::isnan(*number); }

bool Element::may_be_nan() const {
  return is_nan() || influences.Origin(Influence::kNan);
}

bool Element::SameAs(const Element& other) const {
  if (integer && other.integer) return *integer == *other.integer;
  return (number && number == other.number) || (is_nan() && other.is_nan());
}

Element Element::Inexact(int node) const {
  Element element{.magnitude = magnitude, .influences = influences};
  if (integer) element.influences.AddOf(*integer, node);
  if (is_nan()) element.influences.Add(Influence::kNan, node);
  return element;
}

Element Element::Substitute(
    const std::map<std::string, Dim>& replacements) const {
  return integer && !number ? Integer(integer->Substitute(replacements))
                            : *this;
}

Element Either(const Element& a, const Element& b, int node) {
  if (a.SameAs(b)) return a;
  Element result = a.Inexact(node);
  result.influences.Add(b.Inexact(node).influences);
  result.magnitude = a.magnitude | b.magnitude;
  return result;
}

Element Apply(Fn fn, std::span<const Element> operands, const Computation& at) {
  if (fn == Fn::kSelect) return Choose(operands, at.node);
  const Element& a = operands.front();
  const Element& b = operands.back();
  if (a.number && b.number) return Fold(fn, operands, at.result);
  if (const std::optional<double> number = Absorbed(fn, a, b))
    return Element::Number(*number);
  if (a.integer && b.integer) {
    if (std::optional<Element> result =
            OfIntegers(fn, *a.integer, *b.integer, at))
      return *std::move(result);
  }
  Element result = a.Inexact(at.node);
  result.influences.Add(b.Inexact(at.node).influences);
  result.magnitude = MagnitudeOf(fn, a, b);
  if (MayCancel(fn, a, b)) result.influences.Add(Influence::kNan, at.node);
  return result;
}

Element Convert(const Element& operand, const Computation& at) {
  if (operand.number) return Rounded(*operand.number, at.result);
  if (at.result == DType::kBool)
    return Apply(Fn::kNe, std::array{operand, Element::Number(0)}, at);
  if (HoldsPositions(at.result) && (operand.exact() || IsFloat(at.result)))
    return operand;
  Element result = operand.Inexact(at.node);
  // The other types saturate, which may bring a fill within the ordinary.
  if (!IsArithmeticFloat(at.result))
    result.magnitude = result.magnitude | Magnitude();
  return result;
}

}  // namespace graft::dependence
