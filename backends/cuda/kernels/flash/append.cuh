// Decode attention that works out its own query, and appends its own key and
// value. Config has a generated function for one head of each.
#pragma once

#include "graft/backends/cuda/kernels/flash/flash.cuh"
#include "graft/backends/cuda/kernels/step.cuh"

namespace graft::cuda {

// The block that reads the last key writes it, so no block waits for another.
// Blocks that share that tile write the same bytes.
template <class Config>
void BeginByAppending(const AppendLaunch& launch, const Work<Config>& work,
                      TileRing<Config>& ring, char* queries) {
  const int tile = work.tiles.TileOf(static_cast<int>(work.request.keys) - 1) -
                   work.tiles.skipped;
  const bool read = tile >= 0 && tile < work.tiles.count;
  const bool appends =
      work.split == (read ? tile % work.tile_step() / Config::kTeams : 0);
  const int warp = threadIdx.x / 32;
  const bool fills_late = read && appends &&
                          tile < work.tile_step() * Config::kStages &&
                          warp / Config::kRowWarps == tile % Config::kTeams;
  if (!fills_late) ring.Fill();
  const int request = work.request.index;
#pragma unroll 1
  for (int row = warp; row < work.rows + (appends ? 2 : 0);
       row += Config::kThreads / 32) {
    if (row < work.rows) {
      Config::Query(
          launch.step, request, work.Head(launch.flash.params, row),
          [&](int channel, auto chunk) {
            chunk.Store(queries +
                        QueryRows<Config>::Offset(
                            row, channel * sizeof(typename Config::Element)));
          });
    } else if (row == work.rows) {
      Config::AppendKey(launch.step, request, work.kv_head);
    } else {
      Config::AppendValue(launch.step, request, work.kv_head);
    }
  }
  __syncthreads();
  if (fills_late) ring.Fill();
}

template <class Config, class Math>
void FlashAndAppend(const AppendLaunch& launch) {
  extern __shared__ __align__(128) char shared[];
  char* queries = shared + SharedLayout<Config>::kQueries;
  // Rows and channels that are only padding stay zero.
#pragma unroll 1
  for (int i = threadIdx.x;
       i < Config::kBlockRows * QueryRows<Config>::kPitch / 16;
       i += Config::kThreads)
    reinterpret_cast<uint4*>(queries)[i] = {};
  __syncthreads();
  FlashAfter<Config, Math>(launch.flash, [&](const auto& work, auto& ring) {
    BeginByAppending(launch, work, ring, queries);
  });
}

}  // namespace graft::cuda
