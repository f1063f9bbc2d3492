// Products of a few rows with many that come from main memory, whose narrow
// types widen in registers.
#include <algorithm>

#include "graft/backends/cpu/vector/targets.h"
#include "graft/backends/cpu/vector/vector.h"

// Highway includes this file again for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "graft/backends/cpu/vector/streams.cc"
#include <hwy/foreach_target.h>
// Only after that.
#include "graft/backends/cpu/vector/lanes.h"

HWY_BEFORE_NAMESPACE();
namespace graft::cpu::HWY_NAMESPACE {
namespace {

// NOLINTBEGIN(modernize-avoid-c-arrays): std::array would drop the vectors'
// attributes.

// Rows of a that share one pass over b.
constexpr int kHigh = 4;

// More rows take turns on this much of each stream, which stays in the L1
// cache.
constexpr int64_t kSharedBytes = 2048;

// Rows that come from main memory are cut into kWide streams, which are read
// side by side, each strictly in order. Hardware prefetchers follow that, but
// not several neighbouring rows at once: on Zen 4, decoding in f32 takes a
// fifth less time this way.
struct Pass {
  const Rows& b;
  int length;    // Of a stream.
  int distance;  // In rows, to what is fetched ahead.
  // The rows of each stream.
  int first = 0;
  int end = 0;
  // The streams that this pass fetches. If passes over the same rows divide
  // them up, memory is kept busy during all.
  unsigned fetched = 0;
};

template <class S>
class Streams {
 public:
  HWY_INLINE Streams(const Pass& pass, int row) {
    GRAFT_UNROLL
    for (int j = 0; j < kWide; ++j) {
      const void* const* at = pass.b.at + j * pass.length + row;
      now_[j] = static_cast<const S*>(at[0]);
      ahead_[j] = static_cast<const S*>(
          at[(pass.fetched >> j & 1) != 0 ? pass.distance : 0]);
    }
  }

  // Calls `visit(column, vectors)` with one vector of each stream at a time.
  template <class Visit>
  HWY_INLINE void Read(int64_t width, const Visit& visit) const {
    // Two loads of half-precision numbers fill a cache line.
    constexpr int kStep =
        sizeof(S) < sizeof(float) && kN > 1 ? 2 * kLanes : kLanes;
    int64_t column = 0;
    for (; column + kStep <= width; column += kStep)
      ReadLine<kStep>(column, visit);
    if (kStep > kLanes && column < width) ReadLine<kLanes>(column, visit);
  }

 private:
  template <int kCount, class Visit>
  HWY_INLINE void ReadLine(int64_t first, const Visit& visit) const {
    GRAFT_UNROLL
    for (const S* row : ahead_) __builtin_prefetch(row + first, 0, 2);
    _Pragma("GCC unroll 2") for (int i = 0; i < kCount; i += kN) {
      V vectors[kWide];
      GRAFT_UNROLL
      for (int j = 0; j < kWide; ++j) vectors[j] = Load(now_[j] + first + i);
      visit(first + i, vectors);
    }
  }

  const S* now_[kWide];
  const S* ahead_[kWide];
};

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

// For each row of a and each stream, a vector for each of kN rows of the
// stream, whose lanes add up to their dot product.
using Unfolded = V[kWide][kN];

template <class S, int kRows>
HWY_NOINLINE void DotStreams(Matrix a, const Pass& given, Unfolded* to) {
  const Pass pass = given;  // The stores cannot alias a copy.
  const int64_t width = pass.b.width;
  for (int k = pass.first; k < pass.end; ++k) {
    V sums[kRows * kWide];
    GRAFT_UNROLL
    for (V& sum : sums) sum = hn::Zero(kD);
    Streams<S>(pass, k).Read(width, [&](int64_t column,
                                        const V* right) GRAFT_LAMBDA {
      GRAFT_UNROLL
      for (int i = 0; i < kRows; ++i) {
        const V left = Load(a[i] + column);
        GRAFT_UNROLL
        for (int j = 0; j < kWide; ++j)
          sums[i * kWide + j] = hn::MulAdd(left, right[j], sums[i * kWide + j]);
      }
    });
    GRAFT_UNROLL
    for (int i = 0; i < kRows * kWide; ++i)
      to[i / kWide][i % kWide][k % kN] = sums[i];
  }
}

// Adds rows of each stream, with their weights, to kRows rows of c.
template <class S, int kRows>
HWY_NOINLINE void SumStreams(Matrix a, const Pass& given, Matrix c) {
  const Pass pass = given;
  const int64_t width = pass.b.width;
  for (int k = pass.first; k < pass.end; ++k) {
    V weights[kRows * kWide];
    GRAFT_UNROLL
    for (int i = 0; i < kRows * kWide; ++i)
      weights[i] = All(a[i / kWide][i % kWide * pass.length + k]);
    Streams<S>(pass, k).Read(
        width, [&](int64_t column, const V* right) GRAFT_LAMBDA {
          GRAFT_UNROLL
          for (int i = 0; i < kRows; ++i) {
            V sum = Load(c[i] + column);
            GRAFT_UNROLL
            for (int j = 0; j < kWide; ++j)
              sum = hn::MulAdd(weights[i * kWide + j], right[j], sum);
            Store(sum, c[i] + column);
          }
        });
  }
}

// One row, which the streams have left over.
template <class S>
void SumRow(float weight, const void* row, int64_t width, float* sums) {
  for (int64_t j = 0; j < width; j += kN)
    Store(hn::MulAdd(All(weight), LoadAt<S>(row, j), Load(sums + j)), sums + j);
}

// By the number of rows, less one.
struct Kernels {
  std::array<void (*)(Matrix, const Pass&, Unfolded*), kHigh> dot;
  std::array<void (*)(Matrix, const Pass&, Matrix), kHigh> sum;
  void (*sum_row)(float, const void*, int64_t, float*);
};

template <class S>
constexpr Kernels kKernels = {
    {DotStreams<S, 1>, DotStreams<S, 2>, DotStreams<S, 3>, DotStreams<S, 4>},
    {SumStreams<S, 1>, SumStreams<S, 2>, SumStreams<S, 3>, SumStreams<S, 4>},
    SumRow<S>};

const Kernels& KernelsFor(DType dtype) {
  const Kernels* kernels = nullptr;
  VisitRowType(dtype, [&]<class S>(S) { kernels = &kKernels<S>; });
  return *kernels;
}

// How many rows of b have this many bytes.
int RowsIn(int64_t bytes, const Rows& b) {
  return static_cast<int>(std::clamp<int64_t>(
      bytes / std::max<int64_t>(b.width * SizeOf(b.dtype), 1), 1, kRowsAhead));
}

Pass PassOver(const Rows& b, int length) {
  // Of 1, 2 and 4 KiB, this was best for f32 and for bf16.
  constexpr int64_t kBytesAhead = 2048;
  return {b, length, RowsIn(kBytesAhead, b)};
}

// Calls `run(pass, row, count)` until `rows` rows of a have each met the rows
// of the streams that `whole` has.
template <class Run>
void TakeTurns(const Pass& whole, int rows, const Run& run) {
  const int turns = (rows + kHigh - 1) / kHigh;
  const int step = turns == 1 ? whole.end : RowsIn(kSharedBytes, whole.b);
  unsigned every_turn = 0;
  for (int j = 0; j < kWide; j += turns) every_turn |= 1U << j;
  Pass pass = whole;
  for (; pass.first < whole.end; pass.first = pass.end) {
    pass.end = std::min(pass.first + step, whole.end);
    for (int turn = 0; turn < turns; ++turn) {
      pass.fetched = every_turn << std::min(turn, kWide);
      run(pass, turn * kHigh, std::min(kHigh, rows - turn * kHigh));
    }
  }
}

// Of the rows from `pass.first` on.
void StoreDots(const Pass& pass, Unfolded& unfolded, float* to) {
  const int count = pass.end - pass.first;
  for (int j = 0; j < kWide; ++j) {
    float* first = to + j * pass.length + pass.first;
    if (count == kN) {
      Store(Fold<kN>(unfolded[j]), first);
      continue;
    }
    float lanes[kN];
    for (int k = count; k < kN; ++k) unfolded[j][k] = hn::Zero(kD);
    Store(Fold<kN>(unfolded[j]), lanes + 0);
    std::copy_n(lanes, std::min<int>(count, kN), first);
  }
}

}  // namespace

void DotRows(Matrix a, int rows, const Rows& b, Matrix c) {
  const Kernels& kernels = KernelsFor(b.dtype);
  Unfolded unfolded[2 * kHigh];
  Pass pass = PassOver(b, (b.count + kWide - 1) / kWide);
  for (; pass.first < pass.length; pass.first = pass.end) {
    pass.end = std::min(pass.first + kN, pass.length);
    for (int done = 0; done < rows; done += 2 * kHigh) {
      const int some = std::min(2 * kHigh, rows - done);
      TakeTurns(pass, some, [&](const Pass& turn, int row, int count) {
        kernels.dot[count - 1](a.From(done + row), turn, unfolded + row);
      });
      for (int i = 0; i < some; ++i) StoreDots(pass, unfolded[i], c[done + i]);
    }
  }
}

void AddRows(Matrix a, int rows, const Rows& b, Matrix c) {
  const Kernels& kernels = KernelsFor(b.dtype);
  Pass pass = PassOver(b, b.count / kWide);
  pass.end = pass.length;
  TakeTurns(pass, rows, [&](const Pass& turn, int row, int count) {
    kernels.sum[count - 1](a.From(row), turn, c.From(row));
  });
  for (int k = pass.length * kWide; k < b.count; ++k) {
    for (int i = 0; i < rows; ++i)
      kernels.sum_row(a[i][k], b.at[k], b.width, c[i]);
  }
}

// NOLINTEND(modernize-avoid-c-arrays)

}  // namespace graft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace graft::cpu {

HWY_EXPORT(DotRows);
HWY_EXPORT(AddRows);

void DotRows(Matrix a, int rows, const Rows& b, Matrix c) {
  HWY_DYNAMIC_DISPATCH(DotRows)(a, rows, b, c);
}

void AddRows(Matrix a, int rows, const Rows& b, Matrix c) {
  HWY_DYNAMIC_DISPATCH(AddRows)(a, rows, b, c);
}

}  // namespace graft::cpu
#endif
