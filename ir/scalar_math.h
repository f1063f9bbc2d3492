// The host's definition of each elementwise function, for constant folding and
// the CPU backend.
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "graft/ir/elementwise.h"

namespace graft {

// Calls `visit` with a function of three T that computes `fn` and ignores the
// operands it has no use for. T is float, double or int64_t; booleans are 0
// and 1. A loop inside `visit` has no dispatch left in it.
template <class T, class Visit>
void VisitScalarFunction(Fn fn, Visit visit) {
  constexpr bool kFloat = std::is_floating_point_v<T>;
  using Wrapping = std::conditional_t<kFloat, T, uint64_t>;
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
    GRAFT_CASE(kDiv, kFloat || (b != 0 && b != -1)
                         ? a / b
                         : T(Wrapping(a) * Wrapping(b)));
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
    case Fn::kRem:
      return visit([](T a, T b, T) -> T {
        if constexpr (kFloat) {
          return std::fmod(a, b);
        } else {
          return b == 0 || b == -1 ? 0 : a % b;
        }
      });
  }
#undef GRAFT_CASE
}

}  // namespace graft
