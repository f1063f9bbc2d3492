// Element types.
#pragma once

#include <array>
#include <cstdint>

#include "graft/ir/enum_names.h"

namespace graft {

// Tables are indexed by it, but its order says nothing of a type: ask the
// traits.
enum class DType : uint8_t {
  kBool,
  kI8,
  kI32,
  kI64,
  kF8E4M3,
  kF16,
  kBF16,
  kF32,
  kF64
};

struct DTypeTraits {
  enum class Kind : uint8_t { kBool, kInteger, kFloat };

  DType dtype;
  const char* name;
  Kind kind;
  int bits;       // That an element takes in memory.
  int precision;  // Binary digits of an integer or a significand.
};

// A row for each DType, at its value.
inline constexpr auto kDTypeTraits = std::to_array<DTypeTraits>({
    {DType::kBool, "bool", DTypeTraits::Kind::kBool, 8, 1},
    {DType::kI8, "i8", DTypeTraits::Kind::kInteger, 8, 7},
    {DType::kI32, "i32", DTypeTraits::Kind::kInteger, 32, 31},
    {DType::kI64, "i64", DTypeTraits::Kind::kInteger, 64, 63},
    {DType::kF8E4M3, "f8e4m3", DTypeTraits::Kind::kFloat, 8, 4},
    {DType::kF16, "f16", DTypeTraits::Kind::kFloat, 16, 11},
    {DType::kBF16, "bf16", DTypeTraits::Kind::kFloat, 16, 8},
    {DType::kF32, "f32", DTypeTraits::Kind::kFloat, 32, 24},
    {DType::kF64, "f64", DTypeTraits::Kind::kFloat, 64, 53},
});

constexpr const DTypeTraits& TraitsOf(DType dtype) {
  return kDTypeTraits[static_cast<size_t>(dtype)];
}

constexpr auto EnumNames(DType) {
  std::array<const char*, kDTypeTraits.size()> names{};
  for (const DTypeTraits& traits : kDTypeTraits)
    names[static_cast<size_t>(traits.dtype)] = traits.name;
  return names;
}

// In bytes.
constexpr int64_t SizeOf(DType dtype) { return TraitsOf(dtype).bits / 8; }

constexpr bool IsFloat(DType dtype) {
  return TraitsOf(dtype).kind == DTypeTraits::Kind::kFloat;
}

constexpr bool IsInteger(DType dtype) {
  return TraitsOf(dtype).kind == DTypeTraits::Kind::kInteger;
}

constexpr bool IsHalf(DType dtype) {
  return IsFloat(dtype) && TraitsOf(dtype).bits == 16;
}

// The floats that ops compute in; narrower ones are only stored.
constexpr bool IsArithmeticFloat(DType dtype) {
  return IsFloat(dtype) && TraitsOf(dtype).bits >= 16;
}

// f32, unless `dtype` is a wider float.
constexpr DType AtLeastF32(DType dtype) {
  return IsFloat(dtype) && TraitsOf(dtype).bits > 32 ? dtype : DType::kF32;
}

// Whether lengths and positions may have this type.
constexpr bool IsIndex(DType dtype) {
  return IsInteger(dtype) && TraitsOf(dtype).bits >= 32;
}

}  // namespace graft
