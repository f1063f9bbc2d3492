// Functions applied to each element.
#pragma once

#include <array>

#include "graft/ir/attribute.h"

namespace graft {

// Integer arithmetic wraps. Integer kDiv and kRem truncate, and give 0 for a
// zero divisor. kMin and kMax pass NaN on. kSelect is (condition, then, else).
// kShr keeps the sign, and a count outside the width shifts all bits out.
enum class Fn : uint8_t {
  kExp,
  kExpm1,
  kLog,
  kSqrt,
  kTanh,
  kErf,
  kSin,
  kCos,
  kSigmoid,
  kFloor,
  kCeil,
  kIsNan,
  kNeg,
  kAbs,
  kNot,
  kAdd,
  kSub,
  kMul,
  kDiv,
  kRem,
  kPow,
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
  kXor,
  kSelect,
  kAsin,
  kAcos,
  kAtan,
  kAsinh,
  kAcosh,
  kAtanh,
  kBitAnd,
  kBitOr,
  kBitXor,
  kShl,
  kShr,
};

constexpr auto EnumNames(Fn) {
  return std::array{"exp",   "expm1", "log",     "sqrt",    "tanh",   "erf",
                    "sin",   "cos",   "sigmoid", "floor",   "ceil",   "isnan",
                    "neg",   "abs",   "not",     "add",     "sub",    "mul",
                    "div",   "rem",   "pow",     "min",     "max",    "eq",
                    "ne",    "lt",    "le",      "gt",      "ge",     "and",
                    "or",    "xor",   "select",  "asin",    "acos",   "atan",
                    "asinh", "acosh", "atanh",   "bit_and", "bit_or", "bit_xor",
                    "shl",   "shr"};
}

// The inverse trigonometric and hyperbolic functions.
constexpr bool IsInverse(Fn fn) { return fn >= Fn::kAsin && fn <= Fn::kAtanh; }

constexpr bool IsBitwise(Fn fn) { return fn >= Fn::kBitAnd && fn <= Fn::kShr; }

constexpr int Arity(Fn fn) {
  if (fn == Fn::kSelect) return 3;
  return fn <= Fn::kNot || IsInverse(fn) ? 1 : 2;
}

constexpr bool IsComparison(Fn fn) { return fn >= Fn::kEq && fn <= Fn::kGe; }

// Operands broadcast against each other and share one element type. Types
// narrower than f32 compute in f32 and round once. Written as the function's
// name: `add(%a, %b)`.
struct Elementwise {
  static constexpr std::string_view kName = "elementwise";
  static constexpr int kArity = kVariadic;
  Fn fn = Fn::kAdd;

  absl::StatusOr<Type> Infer(OperandTypes operands) const;
};

}  // namespace graft
