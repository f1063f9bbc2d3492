// Element types.
#pragma once

#include <array>
#include <cstdint>

#include "graft/ir/enum_names.h"

namespace graft {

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

constexpr auto EnumNames(DType) {
  return std::array{"bool", "i8",   "i32", "i64", "f8e4m3",
                    "f16",  "bf16", "f32", "f64"};
}

constexpr int64_t SizeOf(DType dtype) {
  return std::array{1, 1, 4, 8, 1, 2, 2, 4, 8}[static_cast<size_t>(dtype)];
}

constexpr bool IsFloat(DType dtype) { return dtype >= DType::kF8E4M3; }

constexpr bool IsInteger(DType dtype) {
  return dtype != DType::kBool && !IsFloat(dtype);
}

constexpr bool IsHalf(DType dtype) {
  return dtype == DType::kF16 || dtype == DType::kBF16;
}

}  // namespace graft
