// Maps a block to its work, from lengths that are read on the device.
#pragma once

#include "graft/backends/cuda/kernels/fault.cuh"
#include "graft/backends/cuda/kernels/flash/launch.h"
#include "graft/backends/cuda/kernels/scalar.cuh"

namespace graft::cuda {

using attention::Params;
using attention::Request;

inline int CeilDiv(int a, unsigned b) {
  return (static_cast<unsigned>(a) + b - 1) / b;
}

// The key tiles that a run of queries can see, numbered without the gap between
// the kept prefix and the window.
template <class Config>
struct KeyTiles {
  int prefix = 0;
  int gap = 0;
  int count = 0;
  int key_end = 0;

  KeyTiles() = default;
  KeyTiles(const Params& p, const Request& request, int first_query,
           int last_query) {
    key_end = VisibleKeys(p, request, last_query).end;
    prefix = CeilDiv(min(request.kept_prefix, key_end), Config::kTileKeys);
    gap = max(min(VisibleKeys(p, request, first_query).begin, key_end) /
                      Config::kTileKeys -
                  prefix,
              0);
    count = CeilDiv(key_end, Config::kTileKeys) - gap;
  }

  int FirstKey(int tile) const {
    return (tile < prefix ? tile : tile + gap) * Config::kTileKeys;
  }

  // -1 if the key is in none of them.
  int TileOf(int key) const {
    const int tile = key / Config::kTileKeys;
    if (key >= key_end || (tile >= prefix && tile < prefix + gap)) return -1;
    return tile < prefix ? tile : tile - gap;
  }
};

template <class Config>
struct Work {
  Request request;
  int kv_head = 0;
  int first_row = 0;
  int rows = 0;  // 0: this block has nothing to do.
  int split = 0;
  int splits = 1;
  KeyTiles<Config> tiles;
  int first_tile = 0;
  int end_tile = 0;

  int Query(const Params& p, int row) const {
    return static_cast<unsigned>(first_row + row) / p.group;
  }
  int Head(const Params& p, int row) const {
    return kv_head * p.head_step +
           static_cast<unsigned>(first_row + row) % p.group * p.group_step;
  }
  Int64 Offset(const Params& p, const attention::Strided& tensor,
               int row) const {
    return RowOffset(tensor, request, Head(p, row), Query(p, row));
  }
};

// A request with a bad length has no keys; one for another launch, no queries.
inline Request Admit(const FlashLaunch& launch, int index) {
  Request request = FindRequest(launch.params, index);
  if (request.keys < 0 || request.keys > launch.params.keys) {
    Report(launch.fault, {.step = launch.step,
                          .index = request.keys,
                          .extent = launch.params.keys});
    request.keys = request.kept_prefix = 0;
  }
  if (request.queries < launch.schedule.min_queries ||
      request.queries > launch.schedule.max_queries)
    request.queries = 0;
  return request;
}

// One of a request's pieces. There are `row_tiles * splits` of them.
struct Piece {
  int request = -1;
  unsigned index = 0;
  unsigned splits = 1;
};

// Every warp works this out for itself, a request to a lane.
template <class Config>
Piece FindBalancedPiece(const FlashLaunch& launch, unsigned piece) {
  const Params& p = launch.params;
  const Schedule& schedule = launch.schedule;
  const int lane = threadIdx.x % 32;
  // The row tiles and key tiles of a request.
  const auto measure = [&](int index) {
    if (index >= p.batch) return int2{0, 0};
    const Request request = Admit(launch, index);
    return int2{CeilDiv(request.queries * p.group, Config::kBlockRows),
                KeyTiles<Config>(p, request, 0, request.queries - 1).count};
  };
  Int64 total = 0;
  for (int first = 0; first < p.batch && schedule.splits > 1; first += 32) {
    const int2 size = measure(first + lane);
    total += Int64{size.x} * size.y;
  }
  const float pieces_per_tile =
      schedule.balanced_pieces /
      static_cast<float>(max(SumAcrossLanes(total), 1LL));
  for (int first = 0; first < p.batch; first += 32) {
    const int2 size = measure(first + lane);
    // The small excess keeps an exact share from rounding down.
    const int share = static_cast<int>(size.y * pieces_per_tile * 1.0001F);
    const unsigned splits =
        max(min(min(share, size.y / schedule.split_tiles), schedule.splits), 1);
    const unsigned count = size.x * splits;
    const unsigned end = PrefixSum(count);
    const int owner = __ffs(__ballot_sync(kAllLanes, piece < end)) - 1;
    if (owner >= 0) {
      return {first + owner, piece - __shfl_sync(kAllLanes, end - count, owner),
              __shfl_sync(kAllLanes, splits, owner)};
    }
    piece -= __shfl_sync(kAllLanes, end, 31);
  }
  return {};
}

template <class Config>
Work<Config> FindWork(const FlashLaunch& launch) {
  const Params& p = launch.params;
  const Schedule& schedule = launch.schedule;
  Work<Config> work;
  work.kv_head = blockIdx.x % p.kv_heads;
  const unsigned number = blockIdx.x / p.kv_heads;
  const unsigned room = schedule.row_tiles * schedule.splits;
  Piece piece{static_cast<int>(number / room), number % room,
              static_cast<unsigned>(schedule.splits)};
  if constexpr (Config::kPacked) {
    if (launch.checked && launch.fault->step != 0) return work;
    if (schedule.balanced_pieces > 0)
      piece = FindBalancedPiece<Config>(launch, number);
    if (piece.request < 0) return work;
  }
  work.request = Admit(launch, piece.request);
  const int rows = work.request.queries * p.group;
  // Last rows first: under a causal mask they take longest.
  const int row_tile = CeilDiv(rows, Config::kBlockRows) - 1 -
                       static_cast<int>(piece.index / piece.splits);
  if (row_tile < 0) return work;
  work.first_row = row_tile * Config::kBlockRows;
  const int own_rows = min(rows - work.first_row, Config::kBlockRows);
  work.tiles = KeyTiles<Config>(p, work.request, work.Query(p, 0),
                                work.Query(p, own_rows - 1));
  const unsigned count = work.tiles.count;
  work.split = piece.index % piece.splits;
  work.splits = max(min(count / schedule.split_tiles, piece.splits), 1U);
  if (work.split >= work.splits) return work;
  const unsigned each = count / work.splits;
  const int extra = count % work.splits;
  work.first_tile = work.split * each + min(work.split, extra);
  work.end_tile = work.first_tile + each + (work.split < extra);
  work.rows = own_rows;
  return work;
}

}  // namespace graft::cuda
