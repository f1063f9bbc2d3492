// Sums, scans and radix selection across a block of 32 warps. Every thread must
// make each call.
#pragma once

#include "graft/backends/cuda/sample/launch.h"
#include "graft/backends/cuda/tile/scalar.cuh"

namespace graft::cuda {

inline int Lane() { return threadIdx.x % 32; }
inline int Warp() { return threadIdx.x / 32; }

// Lane i gets the `x` of the last lane of warp i.
template <class T>
T FromEachWarp(T x) {
  static_assert(kSampleWarps == 32);
  __shared__ T values[kSampleWarps];
  __syncthreads();
  if (Lane() == 31) values[Warp()] = x;
  __syncthreads();
  return values[Lane()];
}

template <class T, class Combine>
T AcrossThreads(T x, Combine combine) {
  return AcrossLanes(FromEachWarp(AcrossLanes(x, combine)), combine);
}

template <class T>
T MaxAcrossThreads(T x) {
  return AcrossThreads(x, [](T a, T b) { return max(a, b); });
}

template <class T>
struct Scanned {
  T before;  // The sum over the threads before this one.
  T total;
};

template <class T>
Scanned<T> ScanThreads(T x) {
  const T through = PrefixSum(x);
  const T warps = PrefixSum(FromEachWarp(through));
  const T earlier = __shfl_sync(kAllLanes, warps, max(Warp() - 1, 0));
  return {through - x + (Warp() == 0 ? 0 : earlier),
          __shfl_sync(kAllLanes, warps, 31)};
}

// Numbers the values of a type in their order, with both zeros as 0. The bits
// of a float that the type lacks are left out.
template <class T>
struct Ranks {
  static constexpr int kSpare = kSame<T, BFloat16>  ? 16
                                : kSame<T, Float16> ? 13
                                                    : 0;

  static int Of(float x) {
    const int size = __float_as_int(fabsf(x)) >> kSpare;
    return x < 0 ? -size : size;
  }
  static float Value(int rank) {
    const float size = __int_as_float(abs(rank) << kSpare);
    return rank < 0 ? -size : size;
  }
};

// Each lane has its own column, so no two atomics of a warp share a bank.
class Histogram {
 public:
  static constexpr int kBits = 8;
  static constexpr int kThreadsPerBin = kSampleThreads >> kBits;

  static void Clear() {
    for (int i = 0; i < kChunks; ++i) Chunk(i) = {};
    __syncthreads();
  }
  static void Add(unsigned bin, unsigned amount) {
    atomicAdd(reinterpret_cast<unsigned*>(Cells()) + 32 * bin + Lane(), amount);
  }
  // A bin's amount in the first of its threads, and 0 in the others.
  static unsigned Collect() {
    __syncthreads();
    unsigned sum = 0;
    for (int i = 0; i < kChunks; ++i) {
      const uint4 chunk = Chunk(i);
      sum += chunk.x + chunk.y + chunk.z + chunk.w;
    }
    sum = SumAcrossLanes<kThreadsPerBin>(sum);
    return threadIdx.x % kThreadsPerBin == 0 ? sum : 0;
  }

 private:
  static constexpr int kChunks = 8 / kThreadsPerBin;

  static uint4* Cells() {
    __shared__ uint4 cells[kSampleThreads * kChunks];
    return cells;
  }
  static uint4& Chunk(int i) { return Cells()[threadIdx.x * kChunks + i]; }
};

struct Cut {
  float least;
  unsigned amount;  // Of the values from `least` up.
  bool reached;
};

// The greatest value from `least` to `most` at which the amounts of the values
// from there up reach `goal(their total)`, or else `least`. The amounts are
// integers, so the order in which they are added does not matter.
//
// `each(least, visit)` shows every value from `least` up to one thread, and may
// show others. A pass settles 8 bits of the range's width.
template <class T, class Each, class Amount, class Goal>
Cut Select(float least, float most, Each each, Amount amount, Goal goal) {
  __shared__ unsigned found_bin, found_above, found_amount;
  int high = Ranks<T>::Of(most);
  unsigned width = unsigned(high) - unsigned(Ranks<T>::Of(least));
  unsigned above = 0;
  unsigned wanted = 0;
  while (true) {
    const int shift = max(32 - __clz(width) - Histogram::kBits, 0);
    const float from = Ranks<T>::Value(unsigned(high) - width);
    const float to = Ranks<T>::Value(high);
    Histogram::Clear();
    each(from, [&](float x) {
      if (x >= from && x <= to) {
        Histogram::Add((unsigned(high) - unsigned(Ranks<T>::Of(x))) >> shift,
                       amount(x));
      }
    });
    const unsigned own = Histogram::Collect();
    const auto [before, total] = ScanThreads(own);
    if (wanted == 0) {
      wanted = max(goal(total), 1U);
      if (total < wanted) return {least, total, false};
    }
    if (above + before < wanted && wanted <= above + before + own) {
      found_bin = threadIdx.x / Histogram::kThreadsPerBin;
      found_above = above + before;
      found_amount = own;
    }
    __syncthreads();
    above = found_above;
    high = unsigned(high) - (found_bin << shift);
    if (shift == 0) return {Ranks<T>::Value(high), above + found_amount, true};
    width = min(width - (found_bin << shift), (1U << shift) - 1);
  }
}

}  // namespace graft::cuda
