// Vectors of floats, loaded from and stored to each element type. Like
// Highway's own headers, this one is read once for each instruction set.
#if defined(GRAFT_LANES_READ) == defined(HWY_TARGET_TOGGLE)
#ifdef GRAFT_LANES_READ
#undef GRAFT_LANES_READ
#else
#define GRAFT_LANES_READ
#endif

#include <hwy/highway.h>

#include "graft/backends/cpu/vector/vector.h"
#include "graft/ir/storage.h"

#undef GRAFT_NATIVE_HALF
#define GRAFT_NATIVE_HALF \
  (HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_NEON)
#define GRAFT_LAMBDA HWY_ATTR __attribute__((always_inline))
#define GRAFT_UNROLL _Pragma("GCC unroll 32")

HWY_BEFORE_NAMESPACE();
namespace graft::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::ScalableTag<float>;
template <class T>
using Like = hn::Rebind<T, Floats>;
using V = hn::Vec<Floats>;

inline constexpr Floats kD;
inline constexpr int kN = HWY_LANES(float);
// An eighth of the vector registers.
inline constexpr int kWide = kN == 1 ? 1 : kN == 8 ? 2 : 4;

// NOLINTBEGIN(modernize-avoid-c-arrays)

HWY_INLINE V All(float x) { return hn::Set(kD, x); }

HWY_INLINE float SumOf(V x) { return hn::GetLane(hn::SumOfLanes(kD, x)); }

HWY_INLINE V Load(const float* from) { return hn::LoadU(kD, from); }

HWY_INLINE V Load(const BFloat16* from) {
  const auto bits =
      hn::LoadU(Like<uint16_t>(), reinterpret_cast<const uint16_t*>(from));
  return hn::BitCast(kD,
                     hn::ShiftLeft<16>(hn::PromoteTo(Like<int32_t>(), bits)));
}

HWY_INLINE V Load(const int8_t* from) {
  return hn::ConvertTo(
      kD, hn::PromoteTo(Like<int32_t>(), hn::LoadU(Like<int8_t>(), from)));
}

HWY_INLINE V Load(const uint8_t* from) {
  return hn::ConvertTo(
      kD, hn::PromoteTo(Like<int32_t>(), hn::LoadU(Like<uint8_t>(), from)));
}

HWY_INLINE V Load(const int32_t* from) {
  return hn::ConvertTo(kD, hn::LoadU(Like<int32_t>(), from));
}

// It truncates and saturates, and NaN gives 0.
template <class Byte>
  requires(std::is_integral_v<Byte> && sizeof(Byte) == 1)
HWY_INLINE void Store(V x, Byte* to) {
  x = hn::IfThenElseZero(hn::Eq(x, x), x);
  x = hn::Min(hn::Max(x, All(INT8_MIN)), All(UINT8_MAX));
  hn::StoreU(hn::DemoteTo(Like<Byte>(), hn::ConvertTo(Like<int32_t>(), x)),
             Like<Byte>(), to);
}

HWY_INLINE V Load(const Bool8* from) {
  const V bytes = Load(reinterpret_cast<const int8_t*>(from));
  return hn::IfThenZeroElse(hn::Eq(bytes, All(0)), All(1));
}

HWY_INLINE void Store(V x, Bool8* to) {
  const V bits = hn::IfThenZeroElse(hn::Eq(x, All(0)), All(1));
  hn::StoreU(
      hn::DemoteTo(Like<uint8_t>(), hn::ConvertTo(Like<int32_t>(), bits)),
      Like<uint8_t>(), reinterpret_cast<uint8_t*>(to));
}

HWY_INLINE void Store(V x, float* to) { hn::StoreU(x, kD, to); }

HWY_INLINE void Store(V x, BFloat16* to) {
  const Like<int32_t> di;
  const auto bits = hn::BitCast(di, x);
  const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(di, 1));
  const V rounded =
      hn::BitCast(kD, hn::Add(hn::Add(bits, odd), hn::Set(di, 0x7fff)));
  const V nan = hn::BitCast(kD, hn::Set(di, INT32_MAX));
  const auto high = hn::BitCast(di, hn::IfThenElse(hn::Eq(x, x), rounded, nan));
  hn::StoreU(hn::DemoteTo(Like<int16_t>(), hn::ShiftRight<16>(high)),
             Like<int16_t>(), reinterpret_cast<int16_t*>(to));
}

#if GRAFT_NATIVE_HALF

using Halves = Like<hwy::float16_t>;

HWY_INLINE V Load(const Float16* from) {
  return hn::PromoteTo(
      kD, hn::LoadU(Halves(), reinterpret_cast<const hwy::float16_t*>(from)));
}

// The same fields in an f16, whose exponent bias is larger by 8. Only NaN, all
// ones, carries into the exponent's top bit.
HWY_INLINE V Load(const Float8* from) {
  const Like<int16_t> di;
  const auto bytes =
      hn::LoadU(Like<int8_t>(), reinterpret_cast<const int8_t*>(from));
  const auto fields = hn::AndNot(hn::Set(di, 0x4000),
                                 hn::ShiftLeft<7>(hn::PromoteTo(di, bytes)));
  const auto nan =
      hn::And(hn::Add(fields, hn::Set(di, 0x80)), hn::Set(di, 0x4000));
  return hn::Mul(hn::PromoteTo(kD, hn::BitCast(Halves(), hn::Or(fields, nan))),
                 hn::Set(kD, 256));
}

HWY_INLINE void Store(V x, Float16* to) {
  hn::StoreU(hn::DemoteTo(Halves(), x), Halves(),
             reinterpret_cast<hwy::float16_t*>(to));
}

#else  // Highway's emulation of f16 has no infinity and no NaN.

template <class S>
V Load(const S* from) {
  float lanes[kN];
  for (int i = 0; i < kN; ++i) lanes[i] = Convert<float>(from[i]);
  return Load(lanes + 0);
}

inline void Store(V x, Float16* to) {
  float lanes[kN];
  Store(x, lanes);
  for (int i = 0; i < kN; ++i) to[i] = Float16(lanes[i]);
}

#endif

// NOLINTEND(modernize-avoid-c-arrays)

template <class S>
HWY_INLINE V LoadAt(const void* row, int64_t column) {
  return Load(static_cast<const S*>(row) + column);
}

#if HWY_TARGET == HWY_SCALAR
HWY_INLINE V Evens(V a, V) { return a; }
HWY_INLINE V Odds(V, V b) { return b; }
#else
// Of the lanes of a, then b.
HWY_INLINE V Evens(V a, V b) { return hn::ConcatEven(kD, b, a); }
HWY_INLINE V Odds(V a, V b) { return hn::ConcatOdd(kD, b, a); }
#endif

// Calls `visit` with a value of the type that Rows of `dtype` hold.
template <class Visit>
void VisitRowType(DType dtype, Visit visit) {
  if (dtype == DType::kF32) return visit(float{});
  if (dtype == DType::kBF16) return visit(BFloat16{});
  if (dtype == DType::kF16) return visit(Float16{});
  return dtype == DType::kI8 ? visit(int8_t{}) : visit(Float8{});
}

}  // namespace graft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
