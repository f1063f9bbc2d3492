// Conversions, and products of matrices that are in a cache.
#include <algorithm>

#include "graft/backends/cpu/vector/cursor.h"
#include "graft/backends/cpu/vector/targets.h"
#include "graft/backends/cpu/vector/vector.h"

// Highway includes this file again for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "graft/backends/cpu/vector/products.cc"
#include <hwy/foreach_target.h>
// Only after that.
#include "graft/backends/cpu/vector/lanes.h"

HWY_BEFORE_NAMESPACE();
namespace graft::cpu::HWY_NAMESPACE {
namespace {

// NOLINTBEGIN(modernize-avoid-c-arrays): std::array would drop the vectors'
// attributes.

// A block of kHigh x kWide sums takes three quarters of the registers.
constexpr int kHigh = kHighestBlock;

// kRows rows and kVectors vectors of c, from `column` on.
template <int kRows, int kVectors>
HWY_NOINLINE void MultiplyBlock(Matrix a, const Rows& b, int64_t column,
                                const float* keep, Matrix c) {
  V sums[kRows * kVectors];
  GRAFT_UNROLL
  for (int i = 0; i < kRows * kVectors; ++i) {
    sums[i] = hn::Zero(kD);
    __builtin_prefetch(c[i / kVectors] + column + i % kVectors * kN, 1, 2);
  }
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
      MultiplyBlock<3, kVectors>, MultiplyBlock<4, kVectors>,
      MultiplyBlock<5, kVectors>, MultiplyBlock<6, kVectors>};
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

template <class S>
void TransposeRows(const Rows& from, Matrix to) {
  for (int first = 0; first < from.count; first += kN) {
    for (int64_t column = 0; column < from.width; column += kN) {
      V x[kN];
      GRAFT_UNROLL
      for (int i = 0; i < kN; ++i) x[i] = LoadAt<S>(from.at[first + i], column);
      GRAFT_UNROLL
      for (int round = 1; round < kN; round *= 2) Deal(x);
      GRAFT_UNROLL
      for (int i = 0; i < kN; ++i) Store(x[i], to[column + i] + first);
    }
  }
}

// NOLINTEND(modernize-avoid-c-arrays)

template <class From, class To>
void ConvertRun(const void* from, int64_t count, void* to) {
  for (int64_t i = 0; i < count; i += kN)
    Store(LoadAt<From>(from, i), static_cast<To*>(to) + i);
}

template <class S>
void CopyRows(const Rows& from, Matrix to) {
  const int64_t width = from.width;
  for (int i = 0; i < from.count; ++i) {
    const auto* row = static_cast<const S*>(from.at[i]);
    const auto* ahead = static_cast<const S*>(from.at[i + kRowsAhead]);
    for (int64_t j = 0; j < width; j += kN) {
      __builtin_prefetch(ahead + j, 0, 2);
      Store(Load(row + j), to[i] + j);
    }
  }
}

}  // namespace

int64_t Target() { return HWY_TARGET; }

void Widen(DType dtype, const void* from, int64_t count, float* to) {
  if (dtype == DType::kBool) return ConvertRun<Bool8, float>(from, count, to);
  VisitRowType(dtype,
               [&]<class S>(S) { ConvertRun<S, float>(from, count, to); });
}

void Narrow(DType dtype, void* to, int64_t count, const float* from) {
  if (dtype == DType::kF16) return ConvertRun<float, Float16>(from, count, to);
  if (dtype == DType::kBF16)
    return ConvertRun<float, BFloat16>(from, count, to);
  if (dtype == DType::kBool) return ConvertRun<float, Bool8>(from, count, to);
  ConvertRun<float, float>(from, count, to);
}

void Fill(float value, int64_t count, float* to) {
  for (int64_t i = 0; i < count; i += kN) Store(All(value), to + i);
}

void WidenRows(const Rows& from, Matrix to) {
  VisitRowType(from.dtype, [&]<class S>(S) { CopyRows<S>(from, to); });
}

void Transpose(const Rows& from, Matrix to) {
  VisitRowType(from.dtype, [&]<class S>(S) { TransposeRows<S>(from, to); });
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
HWY_EXPORT(Fill);
HWY_EXPORT(WidenRows);
HWY_EXPORT(Transpose);
HWY_EXPORT(MultiplyAdd);

std::string InstructionSet() {
  const int64_t target = HWY_DYNAMIC_DISPATCH(Target)();
  return target == HWY_AVX3 ? "AVX-512" : hwy::TargetName(target);
}

void Widen(DType dtype, const void* from, int64_t stride, int64_t count,
           float* to) {
  const bool known = IsRowType(dtype) || dtype == DType::kBool;
  const int64_t whole =
      stride == 0 || (known && stride == 1) ? count / kLanes * kLanes : 0;
  if (whole > 0 && stride == 0)
    HWY_DYNAMIC_DISPATCH(Fill)(LoadAs<float>(dtype, from, 0), whole, to);
  if (whole > 0 && stride == 1)
    HWY_DYNAMIC_DISPATCH(Widen)(dtype, from, whole, to);
  if (whole == count) return;
  LoadRun(dtype,
          static_cast<const std::byte*>(from) + whole * stride * SizeOf(dtype),
          stride, count - whole, to + whole);
}

void Narrow(DType dtype, void* to, int64_t stride, int64_t count,
            const float* from) {
  const bool known =
      IsHalf(dtype) || dtype == DType::kF32 || dtype == DType::kBool;
  const int64_t whole = known && stride == 1 ? count / kLanes * kLanes : 0;
  if (whole > 0) HWY_DYNAMIC_DISPATCH(Narrow)(dtype, to, whole, from);
  if (whole == count) return;
  StoreRun(dtype, static_cast<std::byte*>(to) + whole * SizeOf(dtype), stride,
           count - whole, from + whole);
}

void WidenRows(const Rows& from, Matrix to) {
  HWY_DYNAMIC_DISPATCH(WidenRows)(from, to);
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
