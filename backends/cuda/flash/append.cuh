// Decode attention that works out its own query, and appends its own key and
// value. Config has a generated function for one head of each.
#pragma once

#include "graft/backends/cuda/codegen/generated.cuh"
#include "graft/backends/cuda/flash/flash.cuh"

namespace graft::cuda {

// Stores chunks as a head of the request's last key or value.
template <class Config>
auto LastRowOf(const Params& p, const attention::Strided& cache,
               const Work<Config>& work) {
  using Cache = typename Config::Cache;
  Cache* row = static_cast<Cache*>(cache.data) +
               CacheOffset(p, cache, work.request, work.kv_head,
                           static_cast<int>(work.request.keys) - 1);
  return [row, &cache](int channel, auto chunk) {
    if constexpr (Config::kCacheCopyBytes == 16) {
      chunk.Store(row + channel);
    } else {
#pragma unroll
      for (int i = 0; i < sizeof(chunk) / sizeof(Cache); ++i)
        row[(channel + i) * cache.channel] = chunk[i];
    }
  };
}

// The block that reads the last key writes it, so no block waits for another.
// Blocks that share that tile write the same bytes. False if the call is
// refused.
template <class Config>
bool BeginByAppending(const AppendLaunch& launch, const Work<Config>& work,
                      TileRing<Config>& ring, char* queries) {
  const int tile = work.tiles.TileOf(static_cast<int>(work.request.keys) - 1) -
                   work.tiles.skipped;
  const bool read = tile >= 0 && tile < work.tiles.count;
  const bool appends =
      work.split == (read ? tile % work.tile_step() / Config::kTeams : 0);
  const int warp = threadIdx.x / 32;
  const bool fills_late = read && appends &&
                          tile < work.tile_step() * Config::kStages &&
                          warp / Config::kTeamWarps == tile % Config::kTeams;
  if (!fills_late) ring.Fill();
  const Params& p = launch.flash.params;
  const int request =
      Config::kPacked ? work.request.first_token : work.request.index;
#pragma unroll 1
  for (int row = warp; row < work.rows + (appends ? 2 : 0);
       row += Config::kThreads / 32) {
    if (row < work.rows) {
      Config::Query(
          launch.instruction, request, work.Head(p, row),
          [&](int channel, auto chunk) {
            chunk.Store(queries +
                        QueryRows<Config>::Offset(
                            row, channel * sizeof(typename Config::Element)));
          });
    } else if (!Accepted<Config>(launch.flash)) {
      break;
    } else if (row == work.rows) {
      Config::NewKey(launch.instruction, request, work.kv_head,
                     LastRowOf(p, p.key, work));
    } else {
      Config::NewValue(launch.instruction, request, work.kv_head,
                       LastRowOf(p, p.value, work));
    }
  }
  __syncthreads();
  if (fills_late) ring.Fill();
  if (Accepted<Config>(launch.flash)) return true;
  AwaitCopies<0>();
  return false;
}

// Brings the first keys and values into the L2 cache while the previous kernel
// runs. The live length may still change, which would only waste the effort.
template <class Config>
void PrefetchCache(const FlashLaunch& launch) {
  constexpr int kBlockBytes = 64 << 10;
  using Cache = typename Config::Cache;
  constexpr int kBlockKeys =
      kBlockBytes / ((Config::kKeyDim + Config::kValueDim) * sizeof(Cache));
  const Params& p = launch.params;
  const unsigned piece = blockIdx.x / p.kv_heads;
  const unsigned request = piece / launch.splits / launch.row_tiles;
  const Int64 live =
      Config::kLiveLengths
          ? __ldcg(static_cast<const Int64*>(p.key_length.data)) +
                p.key_length_offset
          : p.keys;
  const int keys = max(min(live, Int64{p.keys}), 0LL);
  const int key = (Config::kWindow ? max(keys - p.window, 0) : 0) +
                  threadIdx.x * launch.splits + piece % launch.splits;
  if (key >= keys || threadIdx.x >= kBlockKeys) return;
  const auto fetch = [&](const attention::Strided& cache, int width) {
    const Cache* row = static_cast<const Cache*>(cache.data) +
                       request * cache.batch +
                       blockIdx.x % p.kv_heads * cache.head + key * cache.token;
#pragma unroll
    for (int channel = 0; channel < width; channel += 128 / sizeof(Cache))
      Prefetch(row + channel * cache.channel);
  };
  fetch(p.key, Config::kKeyDim);
  fetch(p.value, Config::kValueDim);
}

template <class Config, class Math>
void FlashAndAppend(const AppendLaunch& launch) {
  extern __shared__ __align__(128) char shared[];
  char* queries = shared + SharedLayout<Config>::kQueries;
#if __CUDA_ARCH__ >= 900
  LetNextKernelStart();
  if constexpr (!Config::kPacked) PrefetchCache<Config>(launch.flash);
#endif
  unsigned turn = blockIdx.x;
#pragma unroll 1
  while (true) {
    // Rows and channels that are only padding stay zero.
#pragma unroll 1
    for (int i = threadIdx.x;
         i < Config::kBlockRows * QueryRows<Config>::kPitch / 16;
         i += Config::kThreads)
      reinterpret_cast<uint4*>(queries)[i] = {};
    __syncthreads();
    const Work<Config> work = FindWork<Config>(launch.flash, turn);
    if (work.rows != 0) {
      Attend<Config, Math>(launch.flash, work, [&](TileRing<Config>& ring) {
        if constexpr (Config::kDealtPerLane > 0)
          AwaitOperands(launch.flash, work);
        return BeginByAppending(launch, work, ring, queries);
      });
    }
    if (!DrawTurn<Config>(launch.flash, work.turns, turn)) return;
  }
}

}  // namespace graft::cuda
