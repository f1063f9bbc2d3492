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

// The right side of a block is one of the next three, which give a row at a
// time. They are small, since a block has few registers to spare.
class ListedRows {
 public:
  ListedRows(const Rows& rows, int64_t column)
      : at_(rows.at), column_(column) {}

  HWY_INLINE V At(int i) const { return LoadAt<float>(*at_, column_ + i); }
  HWY_INLINE void Next() { ++at_; }

 private:
  const void* const* at_;
  int64_t column_;
};

// With each row it fetches a cache line of one of the runs ahead, or two if the
// strip is wider than that.
class PanelRows {
 public:
  static constexpr int64_t kFetchedBytes = kWide * kN > kLanes ? 128 : 64;

  // It takes those lines off `ahead`.
  PanelRows(const Panel& panel, int64_t column, Runs& ahead)
      : row_(panel.values + column),
        ahead_(reinterpret_cast<uintptr_t>(ahead.first)),
        step_(ahead.pitch) {
    if (ahead.bytes <= 0) {
      ahead_ = reinterpret_cast<uintptr_t>(row_);
      step_ = 0;
    } else {
      ahead.bytes -= kFetchedBytes;
      if (ahead.bytes > 0) ahead.first += kFetchedBytes;
    }
  }

  HWY_INLINE V At(int i) const { return Load(row_ + i); }
  HWY_INLINE void Next() {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): it may be past the matrix.
    const auto* lines = reinterpret_cast<const char*>(ahead_);
    __builtin_prefetch(lines, 0, 2);
    if constexpr (kFetchedBytes > 64) __builtin_prefetch(lines + 64, 0, 2);
    ahead_ += step_;
    row_ += kPanelPitch;
  }

 protected:
  float* row_;

 private:
  uintptr_t ahead_;
  int64_t step_;
};

// Fills the panel on the way, which costs little beside the multiplications.
template <class S>
class SourceRows : public PanelRows {
 public:
  SourceRows(const Panel& panel, int64_t column, Runs& ahead)
      : PanelRows(panel, column, ahead),
        from_(panel.source.first + column * sizeof(S)),
        pitch_(panel.source.pitch) {}

  HWY_INLINE V At(int i) const {
    const V x = LoadAt<S>(from_, i);
    Store(x, row_ + i);
    return x;
  }
  HWY_INLINE void Next() {
    PanelRows::Next();
    from_ += pitch_;
  }

 private:
  const std::byte* from_;
  int64_t pitch_;
};

// Where a block's rows of a and c start.
struct BlockStart {
  Matrix a;
  int depth;
  const float* keep;
  Matrix c;

  HWY_INLINE void Skip(int rows) {
    a.data += rows * a.pitch;
    c.data += rows * c.pitch;
    if (keep != nullptr) keep += rows;
  }
};

// kRows rows and kVectors vectors of c.
template <int kRows, int kVectors, class Right>
HWY_NOINLINE void MultiplyBlock(const BlockStart& at, const Right& given) {
  Right b = given;  // The stores cannot alias copies.
  const Matrix a = at.a;
  V sums[kRows * kVectors];
  GRAFT_UNROLL
  for (V& sum : sums) sum = hn::Zero(kD);
  // Unrolled, this would keep each address in a register for the stores.
  _Pragma("GCC unroll 1") for (int i = 0; i < kRows; ++i) {
    GRAFT_UNROLL
    for (int j = 0; j < kVectors * kN; j += kLanes)
      __builtin_prefetch(at.c[i] + j, 1, 3);
  }
  _Pragma("GCC unroll 4") for (int64_t k = 0, depth = at.depth; k < depth;
                               ++k, b.Next()) {
    V right[kVectors];
    GRAFT_UNROLL
    for (int j = 0; j < kVectors; ++j) right[j] = b.At(j * kN);
    GRAFT_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i) {
      sums[i] = hn::MulAdd(hn::Set(kD, a[i / kVectors][k]), right[i % kVectors],
                           sums[i]);
    }
  }
  const Matrix c = at.c;
  if (const float* keep = at.keep) {
    GRAFT_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i) {
      sums[i] = hn::MulAdd(hn::Set(kD, keep[i / kVectors]),
                           Load(c[i / kVectors] + i % kVectors * kN), sums[i]);
    }
  }
  GRAFT_UNROLL
  for (int i = 0; i < kRows * kVectors; ++i)
    Store(sums[i], c[i / kVectors] + i % kVectors * kN);
}

// `right()` gives the right side of each block in turn.
template <int kVectors, class MakeRight>
HWY_INLINE void MultiplyStrip(BlockStart& at, int rows,
                              const MakeRight& right) {
  using Right = decltype(right());
  static constexpr std::array kByRows = {
      MultiplyBlock<1, kVectors, Right>, MultiplyBlock<2, kVectors, Right>,
      MultiplyBlock<3, kVectors, Right>, MultiplyBlock<4, kVectors, Right>,
      MultiplyBlock<5, kVectors, Right>, MultiplyBlock<6, kVectors, Right>};
  for (; rows > kHigh; rows -= kHigh, at.Skip(kHigh))
    MultiplyBlock<kHigh, kVectors>(at, right());
  if (rows > 0) kByRows[rows - 1](at, right());
}

// Calls `visit(vectors, column)` on strips that are as wide as can be.
template <class Visit>
void ForEachStrip(int64_t width, const Visit& visit) {
  int64_t column = 0;
  for (; column + kWide * kN <= width; column += kWide * kN)
    visit(std::integral_constant<int, kWide>(), column);
  for (; column + 2 * kN <= width; column += 2 * kN)
    visit(std::integral_constant<int, 2>(), column);
  for (; column < width; column += kN)
    visit(std::integral_constant<int, 1>(), column);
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

int StripWidth() { return kWide * kN; }

void Widen(DType dtype, const void* from, int64_t count, float* to) {
  if (dtype == DType::kBool) return ConvertRun<Bool8, float>(from, count, to);
  if (dtype == DType::kU8) return ConvertRun<uint8_t, float>(from, count, to);
  if (dtype == DType::kI32) return ConvertRun<int32_t, float>(from, count, to);
  VisitRowType(dtype,
               [&]<class S>(S) { ConvertRun<S, float>(from, count, to); });
}

void Narrow(DType dtype, void* to, int64_t count, const float* from) {
  if (dtype == DType::kF16) return ConvertRun<float, Float16>(from, count, to);
  if (dtype == DType::kBF16)
    return ConvertRun<float, BFloat16>(from, count, to);
  if (dtype == DType::kBool) return ConvertRun<float, Bool8>(from, count, to);
  if (dtype == DType::kU8) return ConvertRun<float, uint8_t>(from, count, to);
  if (dtype == DType::kI8) return ConvertRun<float, int8_t>(from, count, to);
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
  ForEachStrip(b.width, [&](auto vectors, int64_t column) HWY_ATTR {
    BlockStart at{a, b.count, keep, {c.data + column, c.pitch}};
    MultiplyStrip<vectors()>(at, rows, [&] { return ListedRows(b, column); });
  });
}

void MultiplyPanel(Matrix a, int rows, const Panel& b, Runs ahead,
                   const float* keep, Matrix c) {
  const int filling = b.source.bytes > 0 ? kHigh : 0;
  ForEachStrip(b.width, [&](auto vectors, int64_t column) HWY_ATTR {
    constexpr int kVectors = vectors();
    BlockStart at{a, b.depth, keep, {c.data + column, c.pitch}};
    if (filling > 0) {
      VisitRowType(b.dtype, [&]<class S>(S) {
        MultiplyBlock<kHigh, kVectors>(at, SourceRows<S>(b, column, ahead));
      });
      at.Skip(kHigh);
    }
    MultiplyStrip<kVectors>(at, rows - filling,
                            [&] { return PanelRows(b, column, ahead); });
  });
}

}  // namespace graft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace graft::cpu {

HWY_EXPORT(Target);
HWY_EXPORT(StripWidth);
HWY_EXPORT(Widen);
HWY_EXPORT(Narrow);
HWY_EXPORT(Fill);
HWY_EXPORT(WidenRows);
HWY_EXPORT(Transpose);
HWY_EXPORT(MultiplyAdd);
HWY_EXPORT(MultiplyPanel);

std::string InstructionSet() {
  const int64_t target = HWY_DYNAMIC_DISPATCH(Target)();
  return target == HWY_AVX3 ? "AVX-512" : hwy::TargetName(target);
}

int StripWidth() { return HWY_DYNAMIC_DISPATCH(StripWidth)(); }

void Widen(DType dtype, const void* from, int64_t stride, int64_t count,
           float* to) {
  const bool known = IsRowType(dtype) || dtype == DType::kBool ||
                     dtype == DType::kU8 || dtype == DType::kI32;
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
  const bool known = IsHalf(dtype) || dtype == DType::kF32 ||
                     (SizeOf(dtype) == 1 && !IsFloat(dtype));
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

void MultiplyPanel(Matrix a, int rows, const Panel& b, Runs ahead,
                   const float* keep, Matrix c) {
  HWY_DYNAMIC_DISPATCH(MultiplyPanel)(a, rows, b, ahead, keep, c);
}

}  // namespace graft::cpu
#endif
