// The producer warpgroup of the Hopper kernel. Two of its warps find work and
// load its queries, while the other two still load the tiles of the work
// before.
#pragma once

#include "graft/backends/cuda/flash/hopper_pipeline.cuh"
#include "graft/backends/cuda/tile/counter.cuh"

namespace graft::cuda {

inline constexpr int kLoadingThreads = 32 * kLoadingWarps;

inline unsigned LoadingThread() { return threadIdx.x % kLoadingThreads; }

// Starts the copies of a tile by CopyChunk. Each lane finds the address of one
// row, since that takes a division or a look-up.
template <class Rows, int kRows, bool kHoles = false, class Address>
void CopyRows(char* tile, int valid_rows, Int64 channel_stride,
              Address address) {
  constexpr int kRound = kRows % 32 == 0 ? 32 : 16;
#pragma unroll 1
  for (int first = LoadingThread() / 32 * kRound; first < kRows;
       first += kLoadingWarps * kRound) {
    const auto* own = address(
        min(first + static_cast<int>(threadIdx.x % kRound), valid_rows - 1));
    Rows::template Load<kRound, 32>(
        tile + 128 * first, threadIdx.x % 32, valid_rows - first,
        channel_stride,
        [&](int row, int down) {
          return reinterpret_cast<decltype(own)>(__shfl_sync(
              kAllLanes, reinterpret_cast<UInt64>(own), row + down));
        },
        RowRuns<1, false, kHoles>{});
  }
}

// Every ticket that a block takes draws one more, so as many are drawn as there
// are tickets. A whole warp calls it, for the block's task of that number.
template <class Config>
void TakeTask(const HopperLaunch& launch, unsigned number, Task<Config>& task) {
  const Counter drawn(launch.flash.drawn, launch.tickets);
  bool first = number == 0;
  const int lane = threadIdx.x % 32;
  Work<Config> work;
#pragma unroll 1
  while (work.rows == 0) {
    unsigned ticket = blockIdx.x;
    if (!first && lane == 0) {
      if (number <= 1) drawn.Open();
      ticket = gridDim.x + drawn.Draw();
    }
    ticket = __shfl_sync(kAllLanes, ticket, 0);
    if (ticket >= launch.tickets) break;
    work = FindWork<Config>(launch.flash, ticket);
    first = false;
  }
  if (lane == 0) {
    task.work = work;
    task.tiles = work.TilesBelow(work.tiles.count);
  }
  if (lane >= Config::kRowWarps / 4) return;
  int seen = work.TilesSeenBy(launch.flash.params, 64 * lane, 64);
  if constexpr (Config::kSurveyed) {
    const TilePlan plan = work.PlanOf(lane);
    seen = max(min(seen, plan.end - work.tiles.skipped), 0);
    task.plain[lane] = plan.plain;
  }
  task.seen[lane] = work.TilesBelow(seen);
}

template <class Config, class Ring>
void ProduceQueryTile(const HopperLaunch& launch, const Work<Config>& work,
                      Ring& ring) {
  using Element = typename Config::Element;
  using Rows = QueryRows<Config>;
  const Params& p = launch.flash.params;
  // Another request's rows could move this one's maxima, and so change its
  // bits.
  if (Config::kQueryCopyBytes == 16 && launch.maps_queries &&
      (!Config::kPacked || work.rows == Config::kBlockRows)) {
    const bool issues = LoadingThread() == 0;
    const int head = p.query.head != 0 ? work.Head(p, 0) : 0;
    const int token = work.request.first_token + work.Query(p, 0);
    const int batch = p.query.batch != 0 ? work.request.index : 0;
#pragma unroll
    for (int byte = 0; issues && byte < Rows::kPitch; byte += 128) {
      CopyBox(ring.address() + byte * Config::kBlockRows, &launch.query_map,
              byte / sizeof(Element), head, token, batch, ring.full());
    }
    ring.Publish(issues ? Config::kBlockRows * Rows::kPitch : 0);
    return;
  }
  CopyRows<Rows, Config::kBlockRows>(
      ring.buffer(), work.rows, p.query.channel, [&](int row) {
        return static_cast<const Element*>(p.query.data) +
               work.Offset(p, p.query, row);
      });
  CommitCopies();
  AwaitCopies<0>();
  ShowToAsyncUnits();
  ring.Publish();
}

template <class Config>
void ProduceQueries(const HopperLaunch& launch, Pipeline<Config> pipeline) {
  constexpr int kBarrier = 14;
#pragma unroll 1
  for (unsigned number = 0;; ++number) {
    const Work<Config>& work = pipeline.task(number).work;
    pipeline.notice.AwaitEmpty();
    if (LoadingThread() < 32) TakeTask(launch, number, pipeline.task(number));
    SyncThreadsOf<kLoadingThreads>(kBarrier);
    pipeline.notice.Publish();
    pipeline.queries.AwaitEmpty();
    if (work.rows == 0) break;
    ProduceQueryTile(launch, work, pipeline.queries);
  }
  pipeline.queries.Publish();
}

// Loads the i-th tile of keys or values. `row` is the request's row of a
// continuous cache.
template <class Rows, class Config, class Ring>
void ProduceTile(const HopperLaunch& launch, const Work<Config>& work, int row,
                 int i, const attention::Strided& cache, const CopyMap& map,
                 Ring& ring) {
  using Cache = typename Config::Cache;
  constexpr unsigned kPageSize =
      Config::kPageSize == 0 ? ~0U : Config::kPageSize;
  const int first_key = work.FirstKeyOf(i);
  const int keys = static_cast<int>(work.request.keys);
  const auto row_of = [&](unsigned key) {
    return Config::kPageSize > 0
               ? static_cast<int>(
                     PageOf(launch.flash.params, work.request, key / kPageSize))
               : row;
  };
  const auto within = [](unsigned key) {
    return Config::kPageSize > 0 ? key % kPageSize : key;
  };
  if (GoesByTma<Config>(launch, keys, first_key)) {
    // A tile is one box for each panel, or more if pages are smaller.
    const unsigned down = LoadingThread() * Config::kBoxKeys;
    const bool has_box = down < Config::kTileKeys;
    const int outer =
        has_box && cache.batch != 0 ? row_of(first_key + down) : 0;
    const int head = cache.head != 0 ? work.kv_head : 0;
    ring.AwaitEmpty();
#pragma unroll
    for (int byte = 0; has_box && byte < Rows::kPitch; byte += 128) {
      CopyBox(ring.address() + byte * Config::kTileKeys + 128 * down, &map,
              byte / sizeof(Cache), within(first_key + down), head, outer,
              ring.full());
    }
    ring.Publish(LoadingThread() == 0 ? Config::kTileKeys * Rows::kPitch : 0);
    return;
  }
  ring.AwaitEmpty();
  CopyRows<Rows, Config::kTileKeys, Config::kListed>(
      ring.buffer(), keys - first_key, cache.channel, [&](int down) {
        const int key = Config::kListed
                            ? ListedKey(launch.flash.params, work.request,
                                        work.kv_head, first_key + down)
                            : first_key + down;
        return Config::kListed && key < 0
                   ? nullptr
                   : static_cast<const Cache*>(cache.data) +
                         work.kv_head * cache.head + row_of(key) * cache.batch +
                         within(key) * cache.token;
      });
  HoldForCopies(ring.full());
  ring.Publish();
}

// Keys run a tile ahead of values where the consumers use them so.
template <class Config>
void ProduceTiles(const HopperLaunch& launch, Pipeline<Config> pipeline) {
  // Finding a task and loading its queries takes about as long as this many
  // tiles. Taking it earlier would balance the blocks less well.
  constexpr int kNoticeTiles = 3;
  constexpr int kLead = Config::kChannelWarps == 1 ? 1 : 0;
  const Params& p = launch.flash.params;
#pragma unroll 1
  for (unsigned number = 0;; ++number) {
    pipeline.notice.AwaitFull();
    const Work<Config>& work = pipeline.task(number).work;
    if (work.rows == 0) break;
    const int tiles = pipeline.task(number).tiles;
    const int row = Config::kPageSize > 0 ? 0 : CacheRow(p, work.request);
#pragma unroll 1
    for (int i = 0; i <= tiles; ++i) {
      if (i == max(tiles - kNoticeTiles, 0)) pipeline.notice.Release();
      if (i < tiles && Config::kKeyDim > 0)
        ProduceTile<KeyRows<Config>>(launch, work, row, i, p.key,
                                     launch.key_map, pipeline.keys);
      if (i >= kLead && i - kLead < tiles)
        ProduceTile<ValueRows<Config>>(launch, work, row, i - kLead, p.value,
                                       launch.value_map, pipeline.values);
    }
  }
  CommitCopies();
  AwaitCopies<0>();
}

}  // namespace graft::cuda
