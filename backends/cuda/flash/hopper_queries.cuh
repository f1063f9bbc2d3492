// What the consumers of the Hopper kernel do to their queries before the first
// product.
#pragma once

#include "graft/backends/cuda/flash/prepare.cuh"
#include "graft/backends/cuda/tile/hopper_ptx.cuh"

namespace graft::cuda {

// Each warp of a warpgroup rotates its rows, from `first_row` on, where they
// lie. The group then meets at `barrier`.
template <class Config>
void RotateQueries(const Params& p, const Work<Config>& work, int first_row,
                   char* queries, int barrier) {
  if constexpr (Config::kRotary) {
    PrepareQueries(
        p, work, {first_row, min(first_row + Config::kWarpRows, work.rows), 1},
        queries, nullptr);
    ShowToAsyncUnits();
    SyncThreadsOf<kGroupThreads>(barrier);
  }
}

}  // namespace graft::cuda
