// How each element type is stored on the host, and conversion between them.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "graft/ir/dtype.h"

namespace graft {

// A float narrower than 32 bits. Rounds to nearest even. A format without
// infinities (fp8 e4m3) saturates instead.
template <class Bits, int kMantissa, bool kHasInfinity>
class SmallFloat {
 public:
  SmallFloat() = default;

  explicit SmallFloat(float value) {
    const uint32_t sign = std::signbit(value) ? kSign : 0;
    bits_ = static_cast<Bits>(sign | Magnitude(std::fabs(value)));
  }

  explicit operator float() const {
    const uint32_t magnitude = bits_ & kNan;
    float value = 0;
    if (magnitude > kLargest) {
      value = kHasInfinity && magnitude == kLargest + 1
                  ? std::numeric_limits<float>::infinity()
                  : std::numeric_limits<float>::quiet_NaN();
    } else if (kRebias == 0 || magnitude >> kMantissa != 0) {
      value = std::bit_cast<float>((magnitude << kDropped) + kRebias);
    } else {
      value = static_cast<float>(magnitude) * SubnormalStep();
    }
    return (bits_ & kSign) != 0 ? -value : value;
  }

 private:
  static constexpr int kExponent = 8 * sizeof(Bits) - 1 - kMantissa;
  static constexpr int kBias = (1 << (kExponent - 1)) - 1;
  static constexpr int kDropped = 23 - kMantissa;
  static constexpr uint32_t kRebias = static_cast<uint32_t>(127 - kBias) << 23;
  static constexpr uint32_t kSign = 1U << (kExponent + kMantissa);
  static constexpr uint32_t kNan = kSign - 1;
  static constexpr uint32_t kLargest =
      kHasInfinity ? kNan - (1U << kMantissa) : kNan - 1;

  static float SubnormalStep() {
    return std::ldexp(1.0F, 1 - kBias - kMantissa);
  }

  static uint32_t Magnitude(float value) {
    if (std::isnan(value)) return kNan;
    const auto bits = std::bit_cast<uint32_t>(value);
    if (kRebias != 0 && bits < kRebias + (1U << 23)) {
      return static_cast<uint32_t>(std::nearbyint(value / SubnormalStep()));
    }
    const uint32_t half = (1U << (kDropped - 1)) - 1 + (bits >> kDropped & 1);
    return std::min((bits - kRebias + half) >> kDropped,
                    kLargest + (kHasInfinity ? 1 : 0));
  }

  Bits bits_;
};

using Float8 = SmallFloat<uint8_t, 3, false>;
using Float16 = SmallFloat<uint16_t, 10, true>;
using BFloat16 = SmallFloat<uint16_t, 7, true>;

// A boolean byte. Files may hold any value there; all but zero are true.
struct Bool8 {
  uint8_t byte;
};

// The IR's `cast`: floats truncate towards zero and saturate (NaN gives 0),
// and integers wrap.
template <class To, class From>
To Convert(From value) {
  if constexpr (std::is_same_v<From, Bool8>) {
    return Convert<To>(static_cast<int32_t>(value.byte != 0));
  } else if constexpr (std::is_class_v<From>) {
    return Convert<To>(static_cast<float>(value));
  } else if constexpr (std::is_same_v<To, Bool8>) {
    return Bool8{static_cast<uint8_t>(value != 0)};
  } else if constexpr (std::is_class_v<To>) {
    return To(static_cast<float>(value));
  } else if constexpr (std::is_integral_v<To> &&
                       std::is_floating_point_v<From>) {
    using Limits = std::numeric_limits<To>;
    if (std::isnan(value)) return 0;
    if (value <= static_cast<From>(Limits::min())) return Limits::min();
    if (value >= static_cast<From>(Limits::max())) return Limits::max();
    return static_cast<To>(value);
  } else {
    return static_cast<To>(value);  // NOLINT(bugprone-signed-char-misuse)
  }
}

// Calls `visit` with a value of the C++ type that stores `dtype`.
template <class Visit>
decltype(auto) VisitStorage(DType dtype, Visit visit) {
  switch (dtype) {
    case DType::kBool:
      return visit(Bool8{});
    case DType::kI8:
      return visit(int8_t{});
    case DType::kI32:
      return visit(int32_t{});
    case DType::kI64:
      return visit(int64_t{});
    case DType::kU8:
      return visit(uint8_t{});
    case DType::kI16:
      return visit(int16_t{});
    case DType::kU16:
      return visit(uint16_t{});
    case DType::kU32:
      return visit(uint32_t{});
    case DType::kU64:
      return visit(uint64_t{});
    case DType::kF8E4M3:
      return visit(Float8{});
    case DType::kF16:
      return visit(Float16{});
    case DType::kBF16:
      return visit(BFloat16{});
    case DType::kF32:
      return visit(float{});
    case DType::kF64:
      break;
  }
  return visit(double{});
}

// Element `index` of the `dtype` array at `data`, as a T.
template <class T>
T LoadAs(DType dtype, const void* data, int64_t index) {
  return VisitStorage(dtype, [&]<class S>(S) {
    return Convert<T>(static_cast<const S*>(data)[index]);
  });
}

template <class T>
void StoreAs(DType dtype, void* data, int64_t index, T value) {
  VisitStorage(dtype, [&]<class S>(S) {
    static_cast<S*>(data)[index] = Convert<S>(value);
  });
}

// `value` after a round trip through `dtype`.
template <class T>
T RoundTo(DType dtype, T value) {
  return VisitStorage(
      dtype, [&]<class S>(S) { return Convert<T>(Convert<S>(value)); });
}

}  // namespace graft
