// A matrix of 8 or 16 rows spread over a warp, as tensor cores lay it out.
#pragma once

#include "graft/backends/cuda/kernels/scalar.cuh"

namespace graft::cuda {

// A lane holds row `RowInWarp(half)` for each half, and of every eight columns
// the two from `2 * QuadLane()` on.
inline int QuadLane() { return threadIdx.x % 4; }
inline int RowInWarp(int half) { return threadIdx.x % 32 / 4 + 8 * half; }

template <int kRows, int kColumns>
struct Fragment {
  static constexpr int kHalves = kRows / 8;
  static constexpr int kGroups = kColumns / 8;

  float at[kGroups][4] = {};

  // Calls `visit(element, group, column of the pair)` along one of the rows.
  template <class Visit>
  void ForRow(int half, Visit visit) {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      visit(at[group][2 * half], group, 0);
      visit(at[group][2 * half + 1], group, 1);
    }
  }
};

template <class Config>
using Scores = Fragment<Config::kWarpRows, Config::kTileKeys>;
template <class Config>
using Outputs = Fragment<Config::kWarpRows, Config::kPaddedValueDim>;

inline int KeyInTile(int group, int column) {
  return 8 * group + 2 * QuadLane() + column;
}

}  // namespace graft::cuda
