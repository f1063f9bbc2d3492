// The arithmetic of single elements.
#include <algorithm>
#include <cmath>

#include "graft/backends/reference/reference.h"

namespace graft::reference {
namespace {

// Holds every i64 and every u64.
__extension__ using Whole = __int128;

double Truth(bool holds) { return holds ? 1 : 0; }

double OfOne(Fn fn, double a) {
  switch (fn) {
    case Fn::kExp:
      return std::exp(a);
    case Fn::kExpm1:
      return std::expm1(a);
    case Fn::kLog:
      return std::log(a);
    case Fn::kSqrt:
      return std::sqrt(a);
    case Fn::kTanh:
      return std::tanh(a);
    case Fn::kErf:
      return std::erf(a);
    case Fn::kSin:
      return std::sin(a);
    case Fn::kCos:
      return std::cos(a);
    case Fn::kSigmoid:
      return (1 + std::tanh(a / 2)) / 2;
    case Fn::kFloor:
      return std::floor(a);
    case Fn::kCeil:
      return std::ceil(a);
    case Fn::kIsNan:
      return Truth(std::isnan(a));
    case Fn::kNeg:
      return -a;
    case Fn::kAbs:
      return std::abs(a);
    case Fn::kNot:
      return 1 - a;
    case Fn::kAsin:
      return std::asin(a);
    case Fn::kAcos:
      return std::acos(a);
    case Fn::kAtan:
      return std::atan(a);
    case Fn::kAsinh:
      return std::asinh(a);
    case Fn::kAcosh:
      return std::acosh(a);
    case Fn::kAtanh:
      return std::atanh(a);
    default:
      return NAN;
  }
}

double OfTwo(Fn fn, double a, double b) {
  switch (fn) {
    case Fn::kAdd:
      return a + b;
    case Fn::kSub:
      return a - b;
    case Fn::kMul:
      return a * b;
    case Fn::kDiv:
      return a / b;
    case Fn::kRem:
      return std::fmod(a, b);
    case Fn::kPow:
      return std::pow(a, b);
    case Fn::kMin:
      return std::isunordered(a, b) ? NAN : std::min(a, b);
    case Fn::kMax:
      return std::isunordered(a, b) ? NAN : std::max(a, b);
    case Fn::kEq:
      return Truth(a == b);
    case Fn::kNe:
      return Truth(a != b);
    case Fn::kLt:
      return Truth(a < b);
    case Fn::kLe:
      return Truth(a <= b);
    case Fn::kGt:
      return Truth(a > b);
    case Fn::kGe:
      return Truth(a >= b);
    case Fn::kAnd:
      return a * b;
    case Fn::kOr:
      return std::max(a, b);
    case Fn::kXor:
      return std::abs(a - b);
    default:
      return NAN;
  }
}

// The greatest i64 and u64 have been rounded up to a power of two.
Whole Exactly(DType dtype, double x) {
  const Whole greatest = IsUnsigned(dtype) ? Whole{UINT64_MAX} : INT64_MAX;
  return std::min(static_cast<Whole>(std::clamp(x, -0x1p63, 0x1p64)), greatest);
}

double Wrapped(DType dtype, Whole x) {
  const Whole period = Whole{1} << TraitsOf(dtype).bits;
  return static_cast<double>(((x - LeastOf(dtype)) & (period - 1)) +
                             LeastOf(dtype));
}

// Right in its low 64 bits.
Whole OfIntegers(Fn fn, Whole a, Whole b) {
  const int count = b >= 0 && b < 64 ? static_cast<int>(b) : 64;
  switch (fn) {
    case Fn::kNeg:
      return -a;
    case Fn::kAbs:
      return std::max(a, -a);
    case Fn::kAdd:
      return a + b;
    case Fn::kSub:
      return a - b;
    case Fn::kMul:
      return Whole{static_cast<int64_t>(a)} * static_cast<int64_t>(b);
    case Fn::kDiv:
      return b == 0 ? 0 : a / b;
    case Fn::kRem:
      return b == 0 ? 0 : a % b;
    case Fn::kBitAnd:
      return a & b;
    case Fn::kBitOr:
      return a | b;
    case Fn::kBitXor:
      return a ^ b;
    case Fn::kShl:
      return count == 64 ? 0 : static_cast<uint64_t>(a) << count;
    case Fn::kShr:
      return a >> count;
    default:
      return fn == Fn::kMin ? std::min(a, b) : std::max(a, b);
  }
}

}  // namespace

double Apply(Fn fn, DType dtype, double a, double b, double c) {
  if (fn == Fn::kSelect) return a != 0 ? b : c;
  if (IsInteger(dtype))
    return Wrapped(dtype, OfIntegers(fn, Exactly(dtype, a), Exactly(dtype, b)));
  return Arity(fn) == 1 ? OfOne(fn, a) : OfTwo(fn, a, b);
}

double ConvertTo(DType dtype, double x, DType from) {
  if (dtype == DType::kBool) return Truth(x != 0);
  if (IsFloat(dtype)) return x;
  if (IsInteger(from)) return Wrapped(dtype, Exactly(from, x));
  const auto least = static_cast<double>(LeastOf(dtype));
  const double beyond = least + std::ldexp(1, TraitsOf(dtype).bits);
  return std::isnan(x) ? 0 : std::clamp(std::trunc(x), least, beyond - 1);
}

}  // namespace graft::reference
