// Flash attention for one block: a tile of query rows of one KV head, against
// one split of its keys. Config is written by flash_config.cc.
#pragma once

#include "graft/backends/cuda/flash/core_math.cuh"
#include "graft/backends/cuda/flash/finish_rows.cuh"
#include "graft/backends/cuda/flash/prepare.cuh"
#include "graft/backends/cuda/flash/score_policy.cuh"
#include "graft/backends/cuda/flash/tensor_math.cuh"
#include "graft/backends/cuda/flash/tf32_math.cuh"

namespace graft::cuda {

// Shared memory: the rings, the queries, a scale for each query, then any parts
// of scores. When the keys are done, softmax states take the place of all.
template <class Config>
struct SharedLayout {
  static constexpr int kQueries = Config::kTeams * TileRing<Config>::kBytes;
  static constexpr int kRowScales =
      kQueries + Config::kBlockRows * QueryRows<Config>::kPitch;
  static constexpr int kScoreParts =
      kRowScales + Config::kBlockRows * sizeof(float);
  static_assert(kScoreParts <= Config::kSharedBytes);
  static_assert(Config::kFinishesRows || Config::kTeams * Config::kBlockRows *
                                                 kStateFloats<Config> *
                                                 sizeof(float) <=
                                             Config::kSharedBytes);
};

// Brings the tiles that will fill the rings into the L2 cache, while the
// previous kernel runs. The indices are not known to be sound.
template <class Config>
void PrefetchPages(const FlashLaunch& launch, const Work<Config>& work) {
  using Cache = typename Config::Cache;
  const Params& p = launch.params;
  const unsigned nth = threadIdx.x / Config::kTileKeys;
  const int tile = work.first_tile() + nth % Config::kTeams +
                   nth / Config::kTeams * work.tile_step();
  const unsigned key =
      work.tiles.FirstKey(tile) + threadIdx.x % Config::kTileKeys;
  if (nth >= Config::kTeams * Config::kStages || key >= work.tiles.key_end)
    return;
  const unsigned page =
      ReadIndex(p.pages, work.request.index * p.pages_row +
                             Int64{key / Config::kPageSize} * p.pages.stride);
  if (page >= launch.limits.cache_rows) return;
  const auto fetch = [&](const attention::Strided& cache, int width) {
    const Cache* row = static_cast<const Cache*>(cache.data) +
                       page * cache.batch + work.kv_head * cache.head +
                       key % Config::kPageSize * cache.token;
#pragma unroll
    for (int channel = 0; channel < width; channel += 128 / sizeof(Cache))
      Prefetch(row + channel * cache.channel);
  };
  fetch(p.key, Config::kKeyDim);
  fetch(p.value, Config::kValueDim);
}

// For a block that deals for itself, and has not waited yet.
template <class Config>
void AwaitOperands(const FlashLaunch& launch, const Work<Config>& work) {
  if constexpr (Config::kPageSize > 0) PrefetchPages(launch, work);
  AwaitPreviousKernelAlone();
}

// Starts the loads, and leaves the queries ready and the new tokens appended.
// False if the call is refused.
template <class Config>
bool Begin(const FlashLaunch& launch, const Work<Config>& work,
           TileRing<Config>& ring, char* shared) {
  const Params& p = launch.params;
  char* queries = shared + SharedLayout<Config>::kQueries;
  if constexpr (Config::kFollows) AwaitOperands(launch, work);
  LoadQueries(p, work, queries);
  // Tokens in the tiles that fill the rings must be in the cache first; the
  // others are appended while those tiles are on their way.
  const int filled = work.tile_step() * Config::kStages;
  const int first_new =
      static_cast<int>(work.request.keys) - work.request.queries;
  if (Config::kAppend && work.tiles.TileOf(first_new) < filled) {
    if (Accepted<Config>(launch)) AppendOwnTokens(p, work, 0, filled);
    __syncthreads();
  }
  ring.Fill();
  if (!Accepted<Config>(launch)) {
    AwaitCopies<0>();
    return false;
  }
  if constexpr (Config::kAppend)
    AppendOwnTokens(p, work, filled, work.tiles.count);
  AwaitCopies<Config::kStages>();
  __syncthreads();
  if constexpr (Config::kRotary || Config::kScaledCache) {
    PrepareQueries(
        p, work,
        {static_cast<int>(threadIdx.x / 32), work.rows, Config::kThreads / 32},
        queries,
        reinterpret_cast<float*>(shared + SharedLayout<Config>::kRowScales));
    __syncthreads();
  }
  return true;
}

// Two warps that share their rows each sum half the channels of the scores.
// This gives both the whole. The team's barriers come between two calls.
template <class Config>
void JoinScores(char* memory, Scores<Config>& scores) {
  constexpr int kFirstBarrier = 8;  // Those below are the teams'.
  const int warp = threadIdx.x / 32;
  auto* parts = reinterpret_cast<float4*>(memory);
#pragma unroll
  for (int group = 0; group < scores.kGroups; ++group) {
    const float* x = scores.at[group];
    parts[group * Config::kThreads + threadIdx.x] = {x[0], x[1], x[2], x[3]};
  }
  SyncThreadsOf<64>(kFirstBarrier + (warp & ~Config::kRowWarps));
#pragma unroll
  for (int group = 0; group < scores.kGroups; ++group) {
    const float4 other = parts[group * Config::kThreads +
                               (threadIdx.x ^ 32 * Config::kRowWarps)];
    float* x = scores.at[group];
    x[0] += other.x, x[1] += other.y, x[2] += other.z, x[3] += other.w;
  }
}

// `begin(ring)` does what Begin does.
template <class Config, class Math, class Start>
void Attend(const FlashLaunch& launch, const Work<Config>& work, Start begin) {
  extern __shared__ __align__(128) char shared[];
  using Layout = SharedLayout<Config>;
  const Params& p = launch.params;
  const int team =
      Config::kTeams == 1 ? 0 : threadIdx.x / 32 / Config::kTeamWarps;
  const int first_row =
      threadIdx.x / 32 % Config::kRowWarps * Config::kWarpRows;
  TileRing<Config> ring(launch, work, team, shared);
  const bool counts = OpensCounter(launch, work);
  const CounterWord found = counts ? Arrivals(launch, work).Peek() : 0;
  if (!begin(ring)) return;
  if (counts) Arrivals(launch, work).Open(found);

  const Math math(shared + Layout::kQueries +
                  first_row * QueryRows<Config>::kPitch);
  const PlainKeys plain = work.PlanOf(0).plain;
  const ScorePolicy<Config> policy(
      p, work, first_row,
      reinterpret_cast<const float*>(shared + Layout::kRowScales), plain);
  OnlineSoftmax<Config> softmax;
  const int seen = Config::kRowWarps == 1
                       ? 0
                       : work.TilesSeenBy(p, first_row, Config::kWarpRows);
  int tile = work.first_tile() + team;
  for (; tile < work.tiles.count; tile += work.tile_step()) {
    const int first_key = work.tiles.FirstKey(tile);
    const auto sides = policy.ReadSides(first_key);
    ring.Acquire();
    if (Config::kRowWarps == 1 || tile < seen) {
      Scores<Config> scores;
      if constexpr (kLatentChannels<Config> > 0) {
        math.Score(ring.keys(), scores, ring.values());
      } else {
        math.Score(ring.keys(), scores);
      }
      if constexpr (Config::kChannelWarps > 1)
        JoinScores<Config>(shared + Layout::kScoreParts, scores);
      [[maybe_unused]] const float scale =
          policy.Apply(first_key, sides, scores);
      if constexpr (Config::kFinishesRows) {
        if (softmax.template Weigh<ScorePolicy<Config>::kOneScale>(scores,
                                                                   scale))
          softmax.Rescale();
      } else {
        softmax.Absorb(scores);
      }
      math.Accumulate(scores, ring.values(), softmax.sums());
    }
    ring.Release();
  }
  // A team that is a tile short passes that tile's barriers all the same:
  // racecheck reports false hazards between teams whose barrier counts differ.
  if (Config::kTeams > 1 && Config::kTeamWarps > 1 &&
      tile - team < work.tiles.count) {
    ring.Acquire();
    ring.Release();
  }

  if constexpr (Config::kFinishesRows) {
    softmax.ScaleMaxima(policy.pending_scale());
    FinishRows(launch, work, first_row, softmax);
  } else {
    __syncthreads();
    auto* states = reinterpret_cast<float*>(shared);
    softmax.template Store<Math>(
        states + (team * Config::kBlockRows + first_row) * kStateFloats<Config>,
        work.rows - first_row);
    __syncthreads();
    Finish(launch, work, states);
  }
}

// Blocks that deal for themselves may be fewer than the pieces. Then each piece
// that they finish draws another turn. False if there is none.
template <class Config>
bool DrawTurn(const FlashLaunch& launch, unsigned turns, unsigned& turn) {
  extern __shared__ __align__(128) char shared[];
  if (Config::kDealtPerLane == 0) return false;
  // Even an idle block waits: a launch that ended before its prologue would let
  // the next one pass that.
  AwaitPreviousKernelAlone();
  if (turns <= gridDim.x || Refused(launch.verdicts)) return false;
  auto* drawn = reinterpret_cast<unsigned*>(shared);
  __syncthreads();
  if (threadIdx.x == 0) *drawn = Counter(launch.drawn, turns).Draw();
  __syncthreads();
  turn = gridDim.x + *drawn;
  __syncthreads();
  return turn < turns;
}

template <class Config, class Math>
void Flash(const FlashLaunch& launch) {
  extern __shared__ __align__(128) char shared[];
  unsigned turn = blockIdx.x;
#pragma unroll 1
  while (true) {
    const Work<Config> work = FindWork<Config>(launch, turn);
    if (work.rows != 0) {
      Attend<Config, Math>(launch, work, [&](TileRing<Config>& ring) {
        return Begin(launch, work, ring, shared);
      });
    }
    if (!DrawTurn<Config>(launch, work.turns, turn)) return;
  }
}

}  // namespace graft::cuda
