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
  kF64,
  kU8,
  kI16,
  kU16,
  kU32,
  kU64
};

struct DTypeTraits {
  enum class Kind : uint8_t { kBool, kSigned, kUnsigned, kFloat };

  DType dtype;
  const char* name;
  Kind kind;
  int bits;  // That an element takes in memory.
};

// A row for each DType, at its value.
inline constexpr auto kDTypeTraits = std::to_array<DTypeTraits>({
    {DType::kBool, "bool", DTypeTraits::Kind::kBool, 8},
    {DType::kI8, "i8", DTypeTraits::Kind::kSigned, 8},
    {DType::kI32, "i32", DTypeTraits::Kind::kSigned, 32},
    {DType::kI64, "i64", DTypeTraits::Kind::kSigned, 64},
    {DType::kF8E4M3, "f8e4m3", DTypeTraits::Kind::kFloat, 8},
    {DType::kF16, "f16", DTypeTraits::Kind::kFloat, 16},
    {DType::kBF16, "bf16", DTypeTraits::Kind::kFloat, 16},
    {DType::kF32, "f32", DTypeTraits::Kind::kFloat, 32},
    {DType::kF64, "f64", DTypeTraits::Kind::kFloat, 64},
    {DType::kU8, "u8", DTypeTraits::Kind::kUnsigned, 8},
    {DType::kI16, "i16", DTypeTraits::Kind::kSigned, 16},
    {DType::kU16, "u16", DTypeTraits::Kind::kUnsigned, 16},
    {DType::kU32, "u32", DTypeTraits::Kind::kUnsigned, 32},
    {DType::kU64, "u64", DTypeTraits::Kind::kUnsigned, 64},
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

constexpr bool IsUnsigned(DType dtype) {
  return TraitsOf(dtype).kind == DTypeTraits::Kind::kUnsigned;
}

constexpr bool IsInteger(DType dtype) {
  return IsUnsigned(dtype) ||
         TraitsOf(dtype).kind == DTypeTraits::Kind::kSigned;
}

// The least and the greatest i64 that an integer type holds.
constexpr int64_t LeastOf(DType dtype) {
  return IsUnsigned(dtype) ? 0 : INT64_MIN >> (64 - TraitsOf(dtype).bits);
}

constexpr int64_t GreatestOf(DType dtype) {
  const int digits = TraitsOf(dtype).bits - (IsUnsigned(dtype) ? 0 : 1);
  return digits >= 63 ? INT64_MAX : (int64_t{1} << digits) - 1;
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
  return dtype == DType::kI32 || dtype == DType::kI64;
}

}  // namespace graft
