// Conversions and matrix products, with narrow types widened in registers.
#include <algorithm>

#include "graft/backends/cpu/cursor.h"
#include "graft/backends/cpu/vector/targets.h"
#include "graft/backends/cpu/vector/vector.h"

// Highway includes this file again for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "graft/backends/cpu/vector/products.cc"
#include <hwy/foreach_target.h>
// Only after that.
#include <hwy/highway.h>

#undef GRAFT_NATIVE_HALF
#define GRAFT_NATIVE_HALF \
  (HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_NEON)
#define GRAFT_UNROLL _Pragma("GCC unroll 16")

HWY_BEFORE_NAMESPACE();
namespace graft::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::ScalableTag<float>;
template <class T>
using Like = hn::Rebind<T, Floats>;
using V = hn::Vec<Floats>;

constexpr Floats kD;
constexpr int kN = HWY_LANES(float);
// A block of kHigh x kWide sums takes half of the registers.
constexpr int kHigh = 4;
constexpr int kWide = kN == 1 ? 1 : kN == 8 ? 2 : 4;

// NOLINTBEGIN(modernize-avoid-c-arrays): std::array would drop the vectors'
// attributes.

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

void Store(V x, Float16* to) {
  float lanes[kN];
  Store(x, lanes);
  for (int i = 0; i < kN; ++i) to[i] = Float16(lanes[i]);
}

#endif

template <class S>
HWY_INLINE V LoadAt(const void* row, int64_t column) {
  return Load(static_cast<const S*>(row) + column);
}

// Rows that come from main memory are cut into kWide streams, which are read
// side by side, each strictly in order. Hardware prefetchers follow that, but
// not several neighbouring rows at once: on Zen 4, decoding in f32 takes a
// fifth less time this way.
template <class S>
class Streams {
 public:
  HWY_INLINE Streams(const Rows& rows, int length)
      : at_(rows.at),
        length_(length),
        distance_(static_cast<int>(std::clamp<int64_t>(
            kBytesAhead / (rows.width * sizeof(S)), 1, kRowsAhead))) {}

  HWY_INLINE void MoveTo(int row) {
    GRAFT_UNROLL
    for (int j = 0; j < kWide; ++j) {
      now_[j] = static_cast<const S*>(at_[j * length_ + row]);
      ahead_[j] = static_cast<const S*>(at_[j * length_ + row + distance_]);
    }
  }

  HWY_INLINE V Read(int stream, int64_t column) const {
    __builtin_prefetch(ahead_[stream] + column, 0, 2);
    return Load(now_[stream] + column);
  }

 private:
  // Of 1, 2 and 4 KiB, this was best for f32 and for bf16.
  static constexpr int64_t kBytesAhead = 2048;

  const void* const* at_;
  int length_;
  int distance_;
  const S* now_[kWide];
  const S* ahead_[kWide];
};

#if HWY_TARGET == HWY_SCALAR
HWY_INLINE V Evens(V a, V) { return a; }
HWY_INLINE V Odds(V, V b) { return b; }
#else
// Of the lanes of a, then b.
HWY_INLINE V Evens(V a, V b) { return hn::ConcatEven(kD, b, a); }
HWY_INLINE V Odds(V a, V b) { return hn::ConcatOdd(kD, b, a); }
#endif

// Adds neighbouring lanes until one vector is left. Doing so to kN vectors
// leaves the total of each in its own lane.
template <int kCount>
HWY_INLINE V Fold(const V* x) {
  if constexpr (kCount == 1) {
    return x[0];
  } else {
    const V a = Fold<kCount / 2>(x);
    const V b = Fold<kCount / 2>(x + kCount / 2);
    return hn::Add(Evens(a, b), Odds(a, b));
  }
}

// The dot products of kRows rows of a with kN rows of each stream.
template <class S, int kRows>
HWY_NOINLINE void DotStreams(Matrix a, const Rows& b, int length, int first,
                             Matrix c) {
  V unfolded[kRows * kWide][kN];
  Streams<S> streams(b, length);
  for (int k = 0; k < kN; ++k) {
    streams.MoveTo(first + k);
    V sums[kRows * kWide];
    GRAFT_UNROLL
    for (V& sum : sums) sum = hn::Zero(kD);
    for (int64_t column = 0; column < b.width; column += kN) {
      V left[kRows];
      GRAFT_UNROLL
      for (int i = 0; i < kRows; ++i) left[i] = Load(a[i] + column);
      GRAFT_UNROLL
      for (int j = 0; j < kWide; ++j) {
        const V right = streams.Read(j, column);
        GRAFT_UNROLL
        for (int i = 0; i < kRows; ++i)
          sums[i * kWide + j] = hn::MulAdd(left[i], right, sums[i * kWide + j]);
      }
    }
    GRAFT_UNROLL
    for (int i = 0; i < kRows * kWide; ++i) unfolded[i][k] = sums[i];
  }
  for (int i = 0; i < kRows * kWide; ++i)
    Store(Fold<kN>(unfolded[i]), c[i / kWide] + i % kWide * length + first);
}

// Adds up to kLanes rows of each stream, with their weights, to kRows rows of
// c.
template <class S, int kRows>
HWY_NOINLINE void SumStreams(Matrix a, const Rows& b, int length, int first,
                             Matrix c) {
  const int64_t width = b.width;
  Streams<S> streams(b, length);
  for (int k = first; k < std::min(first + kLanes, length); ++k) {
    streams.MoveTo(k);
    V weights[kRows * kWide];
    GRAFT_UNROLL
    for (int i = 0; i < kRows * kWide; ++i)
      weights[i] = hn::Set(kD, a[i / kWide][i % kWide * length + k]);
    for (int64_t column = 0; column < width; column += kN) {
      V right[kWide];
      GRAFT_UNROLL
      for (int j = 0; j < kWide; ++j) right[j] = streams.Read(j, column);
      GRAFT_UNROLL
      for (int i = 0; i < kRows; ++i) {
        V sum = Load(c[i] + column);
        GRAFT_UNROLL
        for (int j = 0; j < kWide; ++j)
          sum = hn::MulAdd(weights[i * kWide + j], right[j], sum);
        Store(sum, c[i] + column);
      }
    }
  }
}

// kRows rows and kVectors vectors of c, from `column` on.
template <int kRows, int kVectors>
HWY_NOINLINE void MultiplyBlock(Matrix a, const Rows& b, int64_t column,
                                const float* keep, Matrix c) {
  V sums[kRows * kVectors];
  GRAFT_UNROLL
  for (V& sum : sums) sum = hn::Zero(kD);
  for (int k = 0; k < b.count; ++k) {
    V right[kVectors];
    GRAFT_UNROLL
    for (int j = 0; j < kVectors; ++j)
      right[j] = LoadAt<float>(b.at[k], column + j * kN);
    GRAFT_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i) {
      sums[i] = hn::MulAdd(hn::Set(kD, a[i / kVectors][k]), right[i % kVectors],
                           sums[i]);
    }
  }
  GRAFT_UNROLL
  for (int i = 0; i < kRows * kVectors; ++i) {
    float* to = c[i / kVectors] + column + i % kVectors * kN;
    if (keep != nullptr)
      sums[i] = hn::MulAdd(hn::Set(kD, keep[i / kVectors]), Load(to), sums[i]);
    Store(sums[i], to);
  }
}

template <int kVectors>
void MultiplyColumns(Matrix a, int rows, const Rows& b, int64_t column,
                     const float* keep, Matrix c) {
  static constexpr std::array kByRows = {
      MultiplyBlock<1, kVectors>, MultiplyBlock<2, kVectors>,
      MultiplyBlock<3, kVectors>, MultiplyBlock<4, kVectors>};
  for (int i = 0; i < rows; i += kHigh) {
    kByRows[std::min(kHigh, rows - i) - 1](
        a.From(i), b, column, keep == nullptr ? keep : keep + i, c.From(i));
  }
}

// Dealing kN vectors into even and odd lanes log2(kN) times transposes them.
HWY_INLINE void Deal(V (&x)[kN]) {
  V dealt[kN];
  GRAFT_UNROLL
  for (int i = 0; i < kN / 2; ++i) {
    dealt[i] = Evens(x[2 * i], x[2 * i + 1]);
    dealt[i + kN / 2] = Odds(x[2 * i], x[2 * i + 1]);
  }
  GRAFT_UNROLL
  for (int i = 0; i < kN; ++i) x[i] = dealt[i];
}

// The outer loops, for one stored type.
template <class S>
struct Typed {
  static void Widen(const void* from, int64_t count, float* to) {
    for (int64_t i = 0; i < count; i += kN) Store(LoadAt<S>(from, i), to + i);
  }

  static void DotRows(Matrix a, int rows, const Rows& b, Matrix c) {
    static constexpr std::array kByRows = {DotStreams<S, 1>, DotStreams<S, 2>,
                                           DotStreams<S, 3>, DotStreams<S, 4>};
    const int length = (b.count + kWide * kN - 1) / (kWide * kN) * kN;
    for (int first = 0; first < length; first += kN) {
      for (int i = 0; i < rows; i += kHigh)
        kByRows[std::min(kHigh, rows - i) - 1](a.From(i), b, length, first,
                                               c.From(i));
    }
  }

  static void AddRows(Matrix a, int rows, const Rows& b, Matrix c) {
    static constexpr std::array kByRows = {SumStreams<S, 1>, SumStreams<S, 2>,
                                           SumStreams<S, 3>, SumStreams<S, 4>};
    const int length = b.count / kWide;
    for (int first = 0; first < length; first += kLanes) {
      for (int i = 0; i < rows; i += kHigh)
        kByRows[std::min(kHigh, rows - i) - 1](a.From(i), b, length, first,
                                               c.From(i));
    }
    for (int k = length * kWide; k < b.count; ++k) {
      for (int i = 0; i < rows; ++i) {
        for (int64_t j = 0; j < b.width; j += kN) {
          Store(hn::MulAdd(hn::Set(kD, a[i][k]), LoadAt<S>(b.at[k], j),
                           Load(c[i] + j)),
                c[i] + j);
        }
      }
    }
  }

  static void Transpose(const Rows& from, Matrix to) {
    for (int first = 0; first < from.count; first += kN) {
      for (int64_t column = 0; column < from.width; column += kN) {
        V x[kN];
        GRAFT_UNROLL
        for (int i = 0; i < kN; ++i)
          x[i] = LoadAt<S>(from.at[first + i], column);
        GRAFT_UNROLL
        for (int round = 1; round < kN; round *= 2) Deal(x);
        GRAFT_UNROLL
        for (int i = 0; i < kN; ++i) Store(x[i], to[column + i] + first);
      }
    }
  }
};

// NOLINTEND(modernize-avoid-c-arrays)

template <class Visit>
void VisitTyped(DType dtype, Visit visit) {
  if (dtype == DType::kF32) return visit(Typed<float>());
  if (dtype == DType::kBF16) return visit(Typed<BFloat16>());
  if (dtype == DType::kF16) return visit(Typed<Float16>());
  return dtype == DType::kI8 ? visit(Typed<int8_t>()) : visit(Typed<Float8>());
}

template <class S>
void NarrowTo(void* to, int64_t count, const float* from) {
  for (int64_t i = 0; i < count; i += kN)
    Store(Load(from + i), static_cast<S*>(to) + i);
}

}  // namespace

int64_t Target() { return HWY_TARGET; }

void Widen(DType dtype, const void* from, int64_t count, float* to) {
  VisitTyped(dtype, [&](auto typed) { typed.Widen(from, count, to); });
}

void Narrow(DType dtype, void* to, int64_t count, const float* from) {
  if (dtype == DType::kF16) return NarrowTo<Float16>(to, count, from);
  if (dtype == DType::kBF16) return NarrowTo<BFloat16>(to, count, from);
  NarrowTo<float>(to, count, from);
}

void DotRows(Matrix a, int rows, const Rows& b, Matrix c) {
  VisitTyped(b.dtype, [&](auto typed) { typed.DotRows(a, rows, b, c); });
}

void AddRows(Matrix a, int rows, const Rows& b, Matrix c) {
  VisitTyped(b.dtype, [&](auto typed) { typed.AddRows(a, rows, b, c); });
}

void Transpose(const Rows& from, Matrix to) {
  VisitTyped(from.dtype, [&](auto typed) { typed.Transpose(from, to); });
}

void MultiplyAdd(Matrix a, int rows, const Rows& b, const float* keep,
                 Matrix c) {
  int64_t column = 0;
  for (; column + kWide * kN <= b.width; column += kWide * kN)
    MultiplyColumns<kWide>(a, rows, b, column, keep, c);
  for (; column + 2 * kN <= b.width; column += 2 * kN)
    MultiplyColumns<2>(a, rows, b, column, keep, c);
  for (; column < b.width; column += kN)
    MultiplyColumns<1>(a, rows, b, column, keep, c);
}

}  // namespace graft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace graft::cpu {

HWY_EXPORT(Target);
HWY_EXPORT(Widen);
HWY_EXPORT(Narrow);
HWY_EXPORT(DotRows);
HWY_EXPORT(AddRows);
HWY_EXPORT(Transpose);
HWY_EXPORT(MultiplyAdd);

std::string InstructionSet() {
  const int64_t target = HWY_DYNAMIC_DISPATCH(Target)();
  return target == HWY_AVX3 ? "AVX-512" : hwy::TargetName(target);
}

void Widen(DType dtype, const void* from, int64_t stride, int64_t count,
           float* to) {
  const bool known =
      dtype == DType::kI8 || (IsFloat(dtype) && dtype != DType::kF64);
  const int64_t whole = known && stride == 1 ? count / kLanes * kLanes : 0;
  if (whole > 0) HWY_DYNAMIC_DISPATCH(Widen)(dtype, from, whole, to);
  if (whole == count) return;
  LoadRun(dtype, static_cast<const std::byte*>(from) + whole * SizeOf(dtype),
          stride, count - whole, to + whole);
}

void Narrow(DType dtype, void* to, int64_t stride, int64_t count,
            const float* from) {
  const bool known = IsHalf(dtype) || dtype == DType::kF32;
  const int64_t whole = known && stride == 1 ? count / kLanes * kLanes : 0;
  if (whole > 0) HWY_DYNAMIC_DISPATCH(Narrow)(dtype, to, whole, from);
  if (whole == count) return;
  StoreRun(dtype, static_cast<std::byte*>(to) + whole * SizeOf(dtype), stride,
           count - whole, from + whole);
}

void DotRows(Matrix a, int rows, const Rows& b, Matrix c) {
  HWY_DYNAMIC_DISPATCH(DotRows)(a, rows, b, c);
}

void AddRows(Matrix a, int rows, const Rows& b, Matrix c) {
  HWY_DYNAMIC_DISPATCH(AddRows)(a, rows, b, c);
}

void Transpose(const Rows& from, Matrix to) {
  HWY_DYNAMIC_DISPATCH(Transpose)(from, to);
}

void MultiplyAdd(Matrix a, int rows, const Rows& b, const float* keep,
                 Matrix c) {
  HWY_DYNAMIC_DISPATCH(MultiplyAdd)(a, rows, b, keep, c);
}

}  // namespace graft::cpu
#endif
