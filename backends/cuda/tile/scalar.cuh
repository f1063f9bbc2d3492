// Element types and scalar functions. Kernels include no toolkit or standard
// header, and are compiled with every function a device function by default.
#pragma once

namespace graft {

using Int8 = signed char;
using Int16 = short;
using Int64 = long long;
using UInt8 = unsigned char;
using UInt16 = unsigned short;
using UInt64 = unsigned long long;

struct Bool8 {
  unsigned char bits;
};
struct Float8 {
  unsigned char bits;
};
struct Float16 {
  unsigned short bits;
};
struct BFloat16 {
  unsigned short bits;
};

template <class A, class B>
inline constexpr bool kSame = false;
template <class A>
inline constexpr bool kSame<A, A> = true;

template <class T>
inline constexpr bool kIsSigned =
    kSame<T, Int8> || kSame<T, Int16> || kSame<T, int> || kSame<T, Int64>;
template <class T>
inline constexpr bool kIsInteger =
    kIsSigned<T> || kSame<T, UInt8> || kSame<T, UInt16> || kSame<T, unsigned> ||
    kSame<T, UInt64>;

inline constexpr unsigned kAllLanes = 0xffffffff;

inline float Infinity() { return __uint_as_float(0x7f800000); }
inline float NotANumber() { return __uint_as_float(0x7fffffff); }

// An element in the type that it is computed in: float, double, Int64 or
// UInt64.
inline Int64 Widen(Bool8 x) { return x.bits != 0; }
inline Int64 Widen(Int8 x) { return x; }
inline Int64 Widen(Int16 x) { return x; }
inline Int64 Widen(int x) { return x; }
inline Int64 Widen(Int64 x) { return x; }
inline Int64 Widen(UInt8 x) { return x; }
inline Int64 Widen(UInt16 x) { return x; }
inline Int64 Widen(unsigned x) { return x; }
inline UInt64 Widen(UInt64 x) { return x; }
inline float Widen(float x) { return x; }
inline double Widen(double x) { return x; }
inline float Widen(BFloat16 x) {
  return __uint_as_float(unsigned{x.bits} << 16);
}

inline float Widen(Float16 x) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(x.bits));
  return value;
}

inline float Widen(Float8 x) {
  if ((x.bits & 0x7f) == 0x7f) return NotANumber();
  // The same fields in an f16, whose exponent bias is larger by 8.
  return 256 * Widen(Float16{static_cast<unsigned short>(
                   (x.bits & 0x80) << 8 | (x.bits & 0x7f) << 7)});
}

template <class T>
float ToFloat(T x) {
  if constexpr (kSame<T, Int8>) {
    return x;
  } else {
    return static_cast<float>(Widen(x));
  }
}

// Drops low bits, rounding to nearest even.
inline unsigned RoundOff(unsigned bits, int dropped) {
  return (bits + (1U << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
}

inline Float8 ToFloat8(float x) {
  const float size = fminf(fabsf(x), 448);
  const unsigned magnitude =
      x != x             ? 0x7f
      : size < 1.0F / 64 ? __float2uint_rn(size * 512)
                         : RoundOff(__float_as_uint(size) - (120U << 23), 20);
  return {static_cast<unsigned char>((__float_as_uint(x) >> 24 & 0x80) |
                                     magnitude)};
}

// The IR's `cast`, from a widened value.
template <class To, class From>
To Narrow(From x) {
  if constexpr (kSame<To, Bool8>) {
    return {x != 0};
  } else if constexpr (kSame<To, Float8>) {
    return ToFloat8(static_cast<float>(x));
  } else if constexpr (kSame<To, Float16>) {
    Float16 half;
    asm("cvt.rn.f16.f32 %0, %1;"
        : "=h"(half.bits)
        : "f"(static_cast<float>(x)));
    return half;
  } else if constexpr (kSame<To, BFloat16>) {
    BFloat16 half;
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;"
        : "=h"(half.bits)
        : "f"(static_cast<float>(x)));
#else
    half.bits =
        x != x ? 0x7fff : RoundOff(__float_as_uint(static_cast<float>(x)), 16);
#endif
    return half;
  } else if constexpr (kIsSigned<To> && !kIsInteger<From>) {
    constexpr Int64 kMost = ~UInt64{0} >> (65 - 8 * sizeof(To));
    return x != x ? 0
                  : static_cast<To>(
                        max(min(__double2ll_rz(x), kMost), -kMost - 1));
  } else if constexpr (kIsInteger<To> && !kIsInteger<From>) {
    constexpr UInt64 kMost = ~UInt64{0} >> (64 - 8 * sizeof(To));
    return x > 0 ? static_cast<To>(min(__double2ull_rz(x), kMost)) : 0;
  } else {
    return static_cast<To>(x);
  }
}

// `x` as it would be after a round trip through T.
template <class T, class From>
auto Rounded(From x) {
#if __CUDA_ARCH__ >= 800
  if constexpr (kSame<T, BFloat16>) {
    // A pair converts faster than a single value, and with a zero for its low
    // half it needs no widening.
    unsigned pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, 0f00000000;"
        : "=r"(pair)
        : "f"(static_cast<float>(x)));
    return __uint_as_float(pair);
  } else
#endif
  {
    return Widen(Narrow<T>(x));
  }
}

inline Int64 FloorDiv(Int64 a, Int64 b) {
  return b == 0 ? 0 : a / b - (a % b != 0 && (a < 0) != (b < 0));
}

// The elementwise functions, under their names in the IR.
namespace fn {

template <class T>
auto Wrapping(T x) {
  if constexpr (kIsInteger<T>) {
    return static_cast<UInt64>(x);
  } else {
    return x;
  }
}

template <class T>
T exp_of(T a) {
  return exp(a);
}
template <class T>
T expm1_of(T a) {
  return expm1(a);
}
template <class T>
T log_of(T a) {
  return log(a);
}
template <class T>
T sqrt_of(T a) {
  return sqrt(a);
}
template <class T>
T tanh_of(T a) {
  return tanh(a);
}
template <class T>
T erf_of(T a) {
  return erf(a);
}
template <class T>
T sin_of(T a) {
  return sin(a);
}
template <class T>
T cos_of(T a) {
  return cos(a);
}
template <class T>
T asin_of(T a) {
  return asin(a);
}
template <class T>
T acos_of(T a) {
  return acos(a);
}
template <class T>
T atan_of(T a) {
  return atan(a);
}
template <class T>
T asinh_of(T a) {
  return asinh(a);
}
template <class T>
T acosh_of(T a) {
  return acosh(a);
}
template <class T>
T atanh_of(T a) {
  return atanh(a);
}
template <class T>
T sigmoid_of(T a) {
  return 1 / (1 + exp(-a));
}
template <class T>
T floor_of(T a) {
  return floor(a);
}
template <class T>
T ceil_of(T a) {
  return ceil(a);
}
template <class T>
Int64 isnan_of(T a) {
  return a != a;
}
template <class T>
T neg_of(T a) {
  return -Wrapping(a);
}
template <class T>
T abs_of(T a) {
  return a == 0 ? 0 : a < 0 ? neg_of(a) : a;
}
inline UInt64 abs_of(UInt64 a) { return a; }
template <class T>
Int64 not_of(T a) {
  return a == 0;
}
template <class T>
T add_of(T a, T b) {
  return Wrapping(a) + Wrapping(b);
}
template <class T>
T sub_of(T a, T b) {
  return Wrapping(a) - Wrapping(b);
}
template <class T>
T mul_of(T a, T b) {
  return Wrapping(a) * Wrapping(b);
}
// The same, but never merged with a sum into one rounding.
inline Int64 Product(Int64 a, Int64 b) { return mul_of(a, b); }
inline UInt64 Product(UInt64 a, UInt64 b) { return a * b; }
inline float Product(float a, float b) { return __fmul_rn(a, b); }
inline double Product(double a, double b) { return __dmul_rn(a, b); }
template <class T>
T div_of(T a, T b) {
  return (kIsInteger<T> && b == 0) || (kIsSigned<T> && b == T(-1))
             ? mul_of(a, b)
             : a / b;
}
template <class T>
T rem_of(T a, T b) {
  return fmod(a, b);
}
inline int rem_of(int a, int b) { return b == 0 || b == -1 ? 0 : a % b; }
inline Int64 rem_of(Int64 a, Int64 b) { return b == 0 || b == -1 ? 0 : a % b; }
inline UInt64 rem_of(UInt64 a, UInt64 b) { return b == 0 ? 0 : a % b; }
template <class T>
T pow_of(T a, T b) {
  return b == 2 ? Product(a, a) : pow(a, b);
}
template <class T>
T min_of(T a, T b) {
  return a != a || a < b ? a : b;
}
template <class T>
T max_of(T a, T b) {
  return a != a || a > b ? a : b;
}
template <class T>
Int64 eq_of(T a, T b) {
  return a == b;
}
template <class T>
Int64 ne_of(T a, T b) {
  return a != b;
}
template <class T>
Int64 lt_of(T a, T b) {
  return a < b;
}
template <class T>
Int64 le_of(T a, T b) {
  return a <= b;
}
template <class T>
Int64 gt_of(T a, T b) {
  return a > b;
}
template <class T>
Int64 ge_of(T a, T b) {
  return a >= b;
}
template <class T>
Int64 and_of(T a, T b) {
  return a & b;
}
template <class T>
Int64 or_of(T a, T b) {
  return a | b;
}
template <class T>
Int64 xor_of(T a, T b) {
  return a ^ b;
}
template <class T>
T bit_and_of(T a, T b) {
  return a & b;
}
template <class T>
T bit_or_of(T a, T b) {
  return a | b;
}
template <class T>
T bit_xor_of(T a, T b) {
  return a ^ b;
}
template <class T>
T shl_of(T a, T b) {
  return Wrapping(b) < 64 ? Wrapping(a) << b : 0;
}
template <class T>
T shr_of(T a, T b) {
  return Wrapping(b) < 64 ? Widen(a) >> b : Widen(a) >> 63 >> 1;
}
template <class T>
T select_of(Int64 condition, T a, T b) {
  return condition != 0 ? a : b;
}

}  // namespace fn

// Combines `x` over each aligned group of `kLanes` lanes; all get the result.
template <int kLanes = 32, class T, class Combine>
T AcrossLanes(T x, Combine combine) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2)
    x = combine(x, __shfl_xor_sync(kAllLanes, x, distance));
  return x;
}

template <int kLanes = 32, class T>
T SumAcrossLanes(T x) {
  return AcrossLanes<kLanes>(x, [](T a, T b) { return a + b; });
}

// NaN is passed over.
template <int kLanes = 32>
float MaxAcrossLanes(float x) {
  return AcrossLanes<kLanes>(x, [](float a, float b) { return fmaxf(a, b); });
}

inline UInt64 MaxAcrossLanes(UInt64 x) {
#if __CUDA_ARCH__ >= 800
  const unsigned high = __reduce_max_sync(kAllLanes, unsigned(x >> 32));
  return UInt64{high} << 32 |
         __reduce_max_sync(kAllLanes, x >> 32 == high ? unsigned(x) : 0);
#else
  return AcrossLanes(x, [](UInt64 a, UInt64 b) { return max(a, b); });
#endif
}

// The sum of `x` over this lane and those before it.
template <class T>
T PrefixSum(T x) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const T earlier = __shfl_up_sync(kAllLanes, x, distance);
    if (threadIdx.x % 32 >= distance) x += earlier;
  }
  return x;
}

}  // namespace graft
