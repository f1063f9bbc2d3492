// Interval arithmetic on the terms of a score program. The CPU and CUDA kernels
// both compile this file.
#pragma once

#include "graft/backends/calls/params.h"

namespace graft::attention {

// The values that a term takes over a tile. A float that is unbounded at both
// ends may also be NaN.
struct Bounds {
  double low = 0;
  double high = 0;
  // If not 0, the term is this multiple of the score all over the tile.
  double gain = 0;
};

namespace bounds {

inline double Infinite() {
  return __builtin_bit_cast(double, Int64{0x7ff} << 52);
}
inline double Lesser(double a, double b) { return a < b ? a : b; }
inline double Greater(double a, double b) { return a > b ? a : b; }

inline Bounds Anything() { return {-Infinite(), Infinite()}; }
inline Bounds Exactly(double x) { return {x, x}; }
inline Bounds Between(double a, double b) {
  return {Lesser(a, b), Greater(a, b)};
}
inline Bounds Hull(Bounds a, Bounds b) {
  return {Lesser(a.low, b.low), Greater(a.high, b.high),
          a.gain == b.gain ? a.gain : 0};
}
inline Bounds Truth(bool always, bool never) {
  return {always ? 1.0 : 0.0, never ? 0.0 : 1.0};
}
inline bool MayBeNan(Bounds x) {
  return x.low == -Infinite() && x.high == Infinite();
}
inline bool Is(Bounds x, double value) {
  return x.low == value && x.high == value;
}

// NOLINTBEGIN(readability-identifier-naming): they have the IR's names.
inline Bounds select_of(Bounds condition, Bounds a, Bounds b) {
  return condition.low == 1 ? a : condition.high == 0 ? b : Hull(a, b);
}

// Integers and booleans.
namespace whole {

// Anything, if the values may have wrapped or are too large to be exact.
inline Bounds Within(Bounds x, double limit) {
  return x.low > -limit && x.high < limit ? x : Bounds{-0x1p64, 0x1p64};
}

inline Bounds neg_of(Bounds a) { return {-a.high, -a.low}; }
inline Bounds add_of(Bounds a, Bounds b) {
  return {a.low + b.low, a.high + b.high};
}
inline Bounds sub_of(Bounds a, Bounds b) { return add_of(a, neg_of(b)); }
inline Bounds mul_of(Bounds a, Bounds b) {
  return Hull(Between(a.low * b.low, a.low * b.high),
              Between(a.high * b.low, a.high * b.high));
}
inline Bounds min_of(Bounds a, Bounds b) {
  return {Lesser(a.low, b.low), Lesser(a.high, b.high)};
}
inline Bounds max_of(Bounds a, Bounds b) {
  return {Greater(a.low, b.low), Greater(a.high, b.high)};
}
inline Bounds abs_of(Bounds a) {
  return max_of(max_of(a, neg_of(a)), Exactly(0));
}

// Whether `b` is one positive number, and both are small enough for 32 bits.
inline bool Divides(Bounds a, Bounds b) {
  return b.low == b.high && b.low > 0 &&
         Greater(abs_of(a).high, b.low) < 0x1p31;
}
inline Bounds div_of(Bounds a, Bounds b) {
  if (!Divides(a, b)) return Anything();
  const auto quotient = [&](double x) {
    const int whole = static_cast<int>(x) / static_cast<int>(b.low);
    return static_cast<double>(whole);
  };
  return {quotient(a.low), quotient(a.high)};
}
inline Bounds rem_of(Bounds a, Bounds b) {
  if (!Divides(a, b)) return Anything();
  const Bounds whole = div_of(a, b);
  if (whole.low == whole.high) return sub_of(a, mul_of(whole, b));
  return {a.low < 0 ? 1 - b.low : 0, b.low - 1};
}

inline Bounds not_of(Bounds a) { return sub_of(Exactly(1), a); }
inline Bounds and_of(Bounds a, Bounds b) { return min_of(a, b); }
inline Bounds lt_of(Bounds a, Bounds b) {
  return Truth(a.high < b.low, a.low >= b.high);
}
inline Bounds le_of(Bounds a, Bounds b) { return not_of(lt_of(b, a)); }
inline Bounds eq_of(Bounds a, Bounds b) {
  return and_of(le_of(a, b), le_of(b, a));
}

}  // namespace whole

// Floats. Rounding keeps their order, so rounded ends bound rounded results.
namespace real {

inline Bounds Rounded(Bounds x) {
  if (!(x.low <= x.high)) return {-Infinite(), Infinite(), x.gain};
  return {static_cast<float>(x.low), static_cast<float>(x.high), x.gain};
}

inline Bounds neg_of(Bounds a) { return {-a.high, -a.low, -a.gain}; }

inline Bounds add_of(Bounds a, Bounds b) {
  // NaN in a hidden score need not spread, but NaN that is added to it must.
  if ((a.gain != 0 && Is(b, -Infinite())) ||
      (b.gain != 0 && Is(a, -Infinite())))
    return Exactly(-Infinite());
  return Is(b, 0) ? a : Is(a, 0) ? b : Rounded(whole::add_of(a, b));
}

// Of an operation that is monotonic in both operands.
template <class Operation>
Bounds AtCorners(Bounds a, Bounds b, double gain, Operation operation) {
  const Bounds first = {operation(a.low, b.low), operation(a.low, b.high)};
  const Bounds second = {operation(a.high, b.low), operation(a.high, b.high)};
  const auto numbers = [](Bounds x) {
    return x.low <= x.high || x.high < x.low;
  };
  Bounds x = numbers(first) && numbers(second)
                 ? Hull(Between(first.low, first.high),
                        Between(second.low, second.high))
                 : Anything();
  x.gain = gain > -0x1p64 && gain < 0x1p64 ? gain : 0;
  return Rounded(x);
}

inline Bounds mul_of(Bounds a, Bounds b) {
  const double gain = b.low == b.high   ? a.gain * b.low
                      : a.low == a.high ? b.gain * a.low
                                        : 0;
  return AtCorners(a, b, gain, [](double x, double y) { return x * y; });
}

inline Bounds div_of(Bounds a, Bounds b) {
  if (b.low <= 0 && b.high >= 0) return Anything();
  return AtCorners(a, b, b.low == b.high ? a.gain / b.low : 0,
                   [](double x, double y) { return x / y; });
}

inline Bounds max_of(Bounds a, Bounds b) {
  if (MayBeNan(a) || MayBeNan(b)) return Anything();
  return a.low >= b.high ? a : b.low >= a.high ? b : whole::max_of(a, b);
}

}  // namespace real
// NOLINTEND(readability-identifier-naming)

// What a term does to earlier ones.
enum Operation : unsigned char {
  kUnknown,
  kCast,
  kNeg,
  kAbs,
  kNot,
  kAdd,
  kSub,
  kMul,
  kDiv,
  kRem,
  kMin,
  kMax,
  kEq,
  kNe,
  kLt,
  kLe,
  kGt,
  kGe,
  kAnd,
  kOr,
  kSelect,
};

enum Type : unsigned char { kBool, kI32, kI64, kF32 };

// Generated code calls these three with constants, which leave one case.
__attribute__((always_inline)) inline Bounds OnIntegers(Operation operation,
                                                        Bounds a, Bounds b) {
  // clang-format off
  switch (operation) {
    case kNeg: return whole::neg_of(a);
    case kAbs: return whole::abs_of(a);
    case kNot: return whole::not_of(a);
    case kAdd: return whole::add_of(a, b);
    case kSub: return whole::sub_of(a, b);
    case kMul: return whole::mul_of(a, b);
    case kDiv: return whole::div_of(a, b);
    case kRem: return whole::rem_of(a, b);
    case kAnd: case kMin: return whole::min_of(a, b);
    case kOr: case kMax: return whole::max_of(a, b);
    case kEq: return whole::eq_of(a, b);
    case kNe: return whole::not_of(whole::eq_of(a, b));
    case kLt: return whole::lt_of(a, b);
    case kLe: return whole::le_of(a, b);
    case kGt: return whole::lt_of(b, a);
    case kGe: return whole::le_of(b, a);
    default: return Anything();
  }
  // clang-format on
}

__attribute__((always_inline)) inline Bounds OnFloats(Operation operation,
                                                      Bounds a, Bounds b) {
  using real::neg_of;
  // clang-format off
  switch (operation) {
    case kNeg: return neg_of(a);
    case kAdd: return real::add_of(a, b);
    case kSub: return real::add_of(a, neg_of(b));
    case kMul: return real::mul_of(a, b);
    case kDiv: return real::div_of(a, b);
    case kMax: return real::max_of(a, b);
    case kMin: return neg_of(real::max_of(neg_of(a), neg_of(b)));
    case kAbs: case kEq: case kNe: case kLt: case kLe: case kGt: case kGe:
      return MayBeNan(a) || MayBeNan(b) ? Anything() : OnIntegers(operation, a, b);
    default: return Anything();
  }
  // clang-format on
}

// The bounds of a term of type `to`, whose last operand has the type `from`.
__attribute__((always_inline)) inline Bounds Apply(Operation operation, Type to,
                                                   Type from, Bounds a,
                                                   Bounds b = {},
                                                   Bounds c = {}) {
  if (operation == kSelect) return select_of(a, b, c);
  const Bounds x = operation != kCast
                       ? (from == kF32 ? OnFloats(operation, a, b)
                                       : OnIntegers(operation, a, b))
                   : to == kBool ? OnIntegers(kNe, a, Exactly(0))
                                 : a;
  if (to == kF32) return real::Rounded(x);
  if (to == kBool) return MayBeNan(x) ? Bounds{0, 1} : x;
  const Bounds fitting = whole::Within(x, to == kI32 ? 0x1p31 : 0x1p52);
  if (from != kF32 || fitting.high == 0x1p64) return fitting;
  return {static_cast<double>(static_cast<Int64>(x.low)),
          static_cast<double>(static_cast<Int64>(x.high))};
}

}  // namespace bounds
}  // namespace graft::attention
