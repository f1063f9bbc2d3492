// What generated kernels are made of. They supply functions that read and write
// elements; the work is laid over the grid here.
#pragma once

#include "graft/backends/cuda/codegen/instruction_params.h"
#include "graft/backends/cuda/tile/fault.cuh"
#include "graft/backends/cuda/tile/row_team.cuh"

namespace graft::cuda {

// The entry of an axis that an index stands for, or -1 if it is out of range.
inline Int64 EntryOf(Int64 index, Int64 extent, bool wrap) {
  if (index >= extent || index < (wrap ? -extent : 0)) return -1;
  return index < 0 ? index + extent : index;
}

// The same, but it reports a bad index. In a fused instruction, `node` says
// whose that is.
inline Int64 Seek(const InstructionParams& p, Int64 index, Int64 extent,
                  bool wrap, int node = 0) {
  const Int64 entry = EntryOf(index, extent, wrap);
  if (entry < 0) {
    Report(p.fault, {.instruction = p.instruction,
                     .what = node,
                     .index = index,
                     .extent = extent});
  }
  return entry;
}

// Combines one value from each thread of the block, through shared memory.
template <class T, class Combine>
T AcrossBlock(T x, Combine combine) {
  __shared__ T partial[32];
  x = AcrossLanes(x, combine);
  if (blockDim.x == 32) return x;
  __syncthreads();
  if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = x;
  __syncthreads();
  x = partial[0];
  for (int warp = 1; warp < blockDim.x / 32; ++warp)
    x = combine(x, partial[warp]);
  return x;
}

template <class T, class Read, class Combine>
T FoldRow(Int64 length, T identity, Read read, Combine combine) {
  T x = identity;
  for (Int64 i = threadIdx.x; i < length; i += blockDim.x)
    x = combine(x, read(i));
  return AcrossBlock(x, combine);
}

template <class Read>
auto RowSum(Int64 length, Read read) {
  using T = decltype(read(0));
  return FoldRow(length, T{0}, read, [](T a, T b) { return fn::add_of(a, b); });
}

template <class Read>
auto RowMax(Int64 length, Read read) {
  using T = decltype(read(0));
  return FoldRow(length, Narrow<T>(-Infinity()), read,
                 [](T a, T b) { return fn::max_of(a, b); });
}

// The row kernels, under their names in the IR. A block works on one row.
namespace row {

template <class Read, class Write>
void sum_of(Int64 length, Read read, Write write) {
  const auto sum = RowSum(length, read);
  if (threadIdx.x == 0) write(0, sum);
}

template <class Read, class Write>
void mean_of(Int64 length, Read read, Write write) {
  const auto sum = RowSum(length, read);
  if (threadIdx.x == 0)
    write(0, fn::div_of(sum, static_cast<decltype(sum)>(length)));
}

template <class Read, class Write>
void max_of(Int64 length, Read read, Write write) {
  const auto most = RowMax(length, read);
  if (threadIdx.x == 0) length == 0 ? write(0, -Infinity()) : write(0, most);
}

template <class Read, class Write>
void min_of(Int64 length, Read read, Write write) {
  using T = decltype(read(0));
  const T least = FoldRow(length, Narrow<T>(Infinity()), read,
                          [](T a, T b) { return fn::min_of(a, b); });
  if (threadIdx.x == 0) length == 0 ? write(0, Infinity()) : write(0, least);
}

template <class Read, class Write>
void argmax_of(Int64 length, Read read, Write write) {
  const auto most = RowMax(length, read);
  const auto position = [&](Int64 i) {
    const auto x = read(i);
    return x == most || x != x ? i : length;
  };
  const Int64 first = FoldRow(length, length, position,
                              [](Int64 a, Int64 b) { return min(a, b); });
  if (threadIdx.x == 0) write(0, first);
}

// Each round finds the first of the elements that come after the last found.
template <class Read, class Write>
void topk_of(Int64 length, Int64 count, Read read, Write write) {
  const auto before = [&](Int64 a, Int64 b) {
    if (a == length || b == length) return a != length;
    const auto x = read(a);
    const auto y = read(b);
    if ((x != x) != (y != y)) return x != x;
    return x == y || x != x ? a < b : x > y;
  };
  Int64 last = length;
  for (Int64 rank = 0; rank < count; ++rank) {
    last = FoldRow(
        length, length,
        [&](Int64 i) { return rank == 0 || before(last, i) ? i : length; },
        [&](Int64 a, Int64 b) { return before(a, b) ? a : b; });
    if (threadIdx.x == 0) write(rank, last);
  }
}

// The same by one warp, for a row of at most `32 * kSlots` floats. Each becomes
// a key that is larger if it comes first.
template <int kSlots, class Read, class Write>
void short_topk_of(Int64 length, Int64 count, Read read, Write write) {
  UInt64 keys[kSlots];
#pragma unroll
  for (int slot = 0; slot < kSlots; ++slot) {
    const unsigned i = 32 * slot + threadIdx.x;
    const float x = i < length ? read(i) : 0;
    const unsigned bits = x == 0 ? 0 : __float_as_uint(x);
    const unsigned order = x != x ? ~0U : bits >> 31 ? ~bits : bits | 1U << 31;
    keys[slot] = i < length ? UInt64{order} << 32 | ~i : 0;
  }
  UInt64 last = 0;
  for (Int64 rank = 0; rank < count; ++rank) {
    UInt64 best = 0;
#pragma unroll
    for (UInt64& key : keys) {
      if (key == last) key = 0;
      best = max(best, key);
    }
    last = MaxAcrossLanes(best);
    if (threadIdx.x == 0) write(rank, Int64{~static_cast<unsigned>(last)});
  }
}

template <class Read, class Write>
void softmax_of(Int64 length, Read read, Write write) {
  const auto most = RowMax(length, read);
  const auto weight = [&](Int64 i) { return exp(read(i) - most); };
  const auto sum = RowSum(length, weight);
  for (Int64 i = threadIdx.x; i < length; i += blockDim.x)
    write(i, weight(i) / sum);
}

// For a block of one warp.
template <class Read, class Write>
void cumsum_of(Int64 length, Read read, Write write) {
  decltype(read(0)) carried = 0;
  for (Int64 first = 0; first < length; first += 32) {
    const Int64 i = first + threadIdx.x;
    const auto sum = carried + PrefixSum(i < length ? read(i) : 0);
    if (i < length) write(i, sum);
    carried = __shfl_sync(kAllLanes, sum, 31);
  }
}

}  // namespace row

inline Int64 ProductTiles(Int64 extent) {
  return (extent + kProductTile - 1) / kProductTile;
}

// One square of an [m, k] by [k, n] product, a thread for each element.
template <class Left, class Right, class Write>
void MultiplyTile(Int64 tile, Int64 m, Int64 n, Int64 k, Left left, Right right,
                  Write write) {
  using T = decltype(left(0, 0));
  // NVRTC 13.0 crashes on this loop for some constant sizes, so hide them.
  asm("" : "+l"(m), "+l"(n), "+l"(k));
  __shared__ T a[kProductTile][kProductTile + 1];
  __shared__ T b[kProductTile][kProductTile + 1];
  const int y = threadIdx.x / kProductTile;
  const int x = threadIdx.x % kProductTile;
  const Int64 row = tile / ProductTiles(n) * kProductTile + y;
  const Int64 column = tile % ProductTiles(n) * kProductTile + x;
  T sum = 0;
  for (Int64 first = 0; first < k; first += kProductTile) {
    a[y][x] = row < m && first + x < k ? left(row, first + x) : 0;
    b[y][x] = column < n && first + y < k ? right(first + y, column) : 0;
    __syncthreads();
    T part = 0;
#pragma unroll
    for (int i = 0; i < kProductTile; ++i)
      part = fn::add_of(part, fn::mul_of(a[y][i], b[i][x]));
    sum = fn::add_of(sum, part);
    __syncthreads();
  }
  if (row < m && column < n) write(row, column, sum);
}

}  // namespace graft::cuda
