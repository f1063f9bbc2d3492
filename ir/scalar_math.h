// The host's definition of each elementwise function, for constant folding and
// the CPU backend.
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "graft/ir/elementwise.h"

namespace graft {
namespace scalar {

// Whether the processor may trap when it divides by this integer.
template <class T>
bool IsTrappingDivisor(T b) {
  return b == 0 || (std::is_signed_v<T> && b == T(-1));
}

template <class T>
T Quotient(T a, T b) {
  if constexpr (std::is_integral_v<T>) {
    if (IsTrappingDivisor(b)) return T(uint64_t(a) * uint64_t(b));
  }
  return a / b;
}

template <class T>
T Remainder(T a, T b) {
  if constexpr (std::is_integral_v<T>) {
    return IsTrappingDivisor(b) ? 0 : a % b;
  } else {
    return std::fmod(a, b);
  }
}

// Floats have no bitwise functions.
template <Fn kFn, class T>
T Bitwise(T a, T b) {
  if constexpr (std::is_integral_v<T>) {
    if (kFn == Fn::kBitAnd) return a & b;
    if (kFn == Fn::kBitOr) return a | b;
    if (kFn == Fn::kBitXor) return a ^ b;
    const bool within = uint64_t(b) < 64;
    if (kFn == Fn::kShl) return within ? T(uint64_t(a) << b) : 0;
    return within ? a >> b : a >> 63 >> 1;
  } else {
    return NAN;
  }
}

}  // namespace scalar

// Calls `visit` with a function of three T that computes `fn` and ignores the
// operands it has no use for. T is float, double, int64_t or uint64_t; booleans
// are 0 and 1. A loop inside `visit` has no dispatch left in it.
template <class T, class Visit>
void VisitScalarFunction(Fn fn, Visit visit) {
  using Wrapping = std::conditional_t<std::is_floating_point_v<T>, T, uint64_t>;
#define GRAFT_CASE(name, expression)                                   \
  case Fn::name:                                                       \
    return visit([](T a, [[maybe_unused]] T b, [[maybe_unused]] T c) { \
      return static_cast<T>(expression);                               \
    })
  switch (fn) {
    GRAFT_CASE(kExp, std::exp(a));
    GRAFT_CASE(kExpm1, std::expm1(a));
    GRAFT_CASE(kLog, std::log(a));
    GRAFT_CASE(kSqrt, std::sqrt(a));
    GRAFT_CASE(kTanh, std::tanh(a));
    GRAFT_CASE(kErf, std::erf(a));
    GRAFT_CASE(kSin, std::sin(a));
    GRAFT_CASE(kCos, std::cos(a));
    GRAFT_CASE(kSigmoid, 1 / (1 + std::exp(-a)));
    GRAFT_CASE(kFloor, std::floor(a));
    GRAFT_CASE(kCeil, std::ceil(a));
    GRAFT_CASE(kIsNan, std::isnan(a));
    GRAFT_CASE(kNeg, -Wrapping(a));
    GRAFT_CASE(kAbs, std::signbit(a) ? -Wrapping(a) : Wrapping(a));
    GRAFT_CASE(kNot, a == 0);
    GRAFT_CASE(kAdd, Wrapping(a) + Wrapping(b));
    GRAFT_CASE(kSub, Wrapping(a) - Wrapping(b));
    GRAFT_CASE(kMul, Wrapping(a) * Wrapping(b));
    GRAFT_CASE(kDiv, scalar::Quotient(a, b));
    GRAFT_CASE(kRem, scalar::Remainder(a, b));
    GRAFT_CASE(kPow, b == 2 ? a * a : std::pow(a, b));
    GRAFT_CASE(kMin, std::isnan(a) || a < b ? a : b);
    GRAFT_CASE(kMax, std::isnan(a) || a > b ? a : b);
    GRAFT_CASE(kEq, a == b);
    GRAFT_CASE(kNe, a != b);
    GRAFT_CASE(kLt, a < b);
    GRAFT_CASE(kLe, a <= b);
    GRAFT_CASE(kGt, a > b);
    GRAFT_CASE(kGe, a >= b);
    GRAFT_CASE(kAnd, a != 0 && b != 0);
    GRAFT_CASE(kOr, a != 0 || b != 0);
    GRAFT_CASE(kXor, (a != 0) != (b != 0));
    GRAFT_CASE(kSelect, a != 0 ? b : c);
    GRAFT_CASE(kAsin, std::asin(a));
    GRAFT_CASE(kAcos, std::acos(a));
    GRAFT_CASE(kAtan, std::atan(a));
    GRAFT_CASE(kAsinh, std::asinh(a));
    GRAFT_CASE(kAcosh, std::acosh(a));
    GRAFT_CASE(kAtanh, std::atanh(a));
    GRAFT_CASE(kBitAnd, scalar::Bitwise<Fn::kBitAnd>(a, b));
    GRAFT_CASE(kBitOr, scalar::Bitwise<Fn::kBitOr>(a, b));
    GRAFT_CASE(kBitXor, scalar::Bitwise<Fn::kBitXor>(a, b));
    GRAFT_CASE(kShl, scalar::Bitwise<Fn::kShl>(a, b));
    GRAFT_CASE(kShr, scalar::Bitwise<Fn::kShr>(a, b));
  }
#undef GRAFT_CASE
}

}  // namespace graft
