// The ways in which tiled.cuh finds the rows that share a matrix. A group has
// at most `Config::kRows` of them.
#pragma once

#include "graft/backends/cuda/codegen/generated.cuh"
#include "graft/backends/cuda/product/launch.h"

namespace graft::cuda {

template <class Config>
struct RowsInOrder {
  static constexpr bool kOneMatrix = true;

  static int Count(const InstructionParams& p) {
    return (Config::RowCount(p) + Config::kRows - 1) / Config::kRows;
  }
  static RowGroup At(const InstructionParams& p, int group) {
    const int first = group * Config::kRows;
    return {0, first, min(Config::RowCount(p) - first, Config::kRows)};
  }
  static int Row(const InstructionParams&, int place) { return place; }
};

// So few rows seldom share a matrix.
template <class Config>
struct RowsAlone {
  static constexpr bool kOneMatrix = false;

  static int Count(const InstructionParams& p) { return Config::RowCount(p); }
  static RowGroup At(const InstructionParams& p, int group) {
    return {Config::Matrix(p, group), group, 1};
  }
  static int Row(const InstructionParams&, int place) { return place; }
};

// As SortRows has left them.
template <class Config>
struct RowsByMatrix {
  static constexpr bool kOneMatrix = false;

  static int& Count(const InstructionParams& p) {
    return static_cast<SortedRows*>(p.workspace)->groups;
  }
  static RowGroup& At(const InstructionParams& p, int group) {
    return reinterpret_cast<RowGroup*>(&Count(p) + 1)[group];
  }
  static int& Row(const InstructionParams& p, int place) {
    return reinterpret_cast<int*>(&At(p, Config::kMostGroups))[place];
  }
};

// A counting sort by one block. The order among a matrix's rows varies, but no
// row's result depends on its place.
template <class Config>
void SortRows(const InstructionParams& p) {
  using Sorted = RowsByMatrix<Config>;
  constexpr bool kFits = Config::kMatrices <= kMostSharedCounts;
  __shared__ int shared_counts[kFits ? Config::kMatrices : 1];
  AwaitPreviousKernel();
  const int rows = Config::RowCount(p);
  int* counts = kFits ? shared_counts : &Sorted::Row(p, rows);
  for (int i = threadIdx.x; i < Config::kMatrices; i += kSortThreads)
    counts[i] = 0;
  __syncthreads();
  for (int row = threadIdx.x; row < rows; row += kSortThreads)
    atomicAdd(&counts[Config::Matrix(p, row)], 1);
  __syncthreads();
  if (threadIdx.x < 32) {
    int places = 0;
    int groups = 0;
    for (int first = 0; first < Config::kMatrices; first += 32) {
      const int matrix = first + threadIdx.x;
      const int count = matrix < Config::kMatrices ? counts[matrix] : 0;
      const int own = (count + Config::kRows - 1) / Config::kRows;
      places += PrefixSum(count);
      groups += PrefixSum(own);
      if (count > 0) counts[matrix] = places - count;
      for (int i = 0; i < own; ++i) {
        const int left = count - i * Config::kRows;
        Sorted::At(p, groups - own + i) = {matrix, places - left,
                                           min(left, Config::kRows)};
      }
      places = __shfl_sync(kAllLanes, places, 31);
      groups = __shfl_sync(kAllLanes, groups, 31);
    }
    if (threadIdx.x == 0) Sorted::Count(p) = groups;
  }
  __syncthreads();
  for (int row = threadIdx.x; row < rows; row += kSortThreads)
    Sorted::Row(p, atomicAdd(&counts[Config::Matrix(p, row)], 1)) = row;
}

}  // namespace graft::cuda
