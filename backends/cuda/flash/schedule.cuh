// Maps a block to its work, from lengths that are read on the device.
#pragma once

#include "graft/backends/cuda/flash/launch.h"
#include "graft/backends/cuda/flash/score_bounds.cuh"
#include "graft/backends/cuda/tile/fault.cuh"
#include "graft/backends/cuda/tile/ptx.cuh"

namespace graft::cuda {

using attention::Params;
using attention::Request;

inline int CeilDiv(int a, unsigned b) {
  return (static_cast<unsigned>(a) + b - 1) / b;
}

// Whether the prologue found a bad index. Whole warps call it.
inline bool Refused(const Verdicts* verdicts) {
  static_assert(kCheckBlocks == 4 * 32);
  const int4 failed =
      reinterpret_cast<const int4*>(verdicts->failed)[threadIdx.x % 32];
  return __any_sync(kAllLanes, failed.x | failed.y | failed.z | failed.w);
}

// The key tiles that a run of queries can see, numbered without the gap between
// the kept prefix and the window.
struct KeyTiles {
  int tile_keys = 1;
  int prefix = 0;
  int gap = 0;
  int skipped = 0;  // The first tiles, which a score program hides.
  int count = 0;
  int key_end = 0;

  explicit KeyTiles(int keys) : tile_keys(keys) {}

  void Cover(const Params& p, const Request& request, int first_query,
             int last_query) {
    key_end = VisibleKeys(p, request, last_query).end;
    prefix = CeilDiv(min(request.kept_prefix, key_end), tile_keys);
    gap = max(
        min(VisibleKeys(p, request, first_query).begin, key_end) / tile_keys -
            prefix,
        0);
    count = CeilDiv(key_end, tile_keys) - gap;
  }

  int FirstKey(int tile) const {
    tile += skipped;
    return (tile < prefix ? tile : tile + gap) * tile_keys;
  }

  // -1 if the key is in none of them.
  int TileOf(int key) const {
    const int tile = key / tile_keys;
    if (key >= key_end || (tile >= prefix && tile < prefix + gap)) return -1;
    return tile < prefix ? tile : tile - gap;
  }
};

template <class Config>
struct Work {
  Request request;
  unsigned block = 0;  // Its number in the launch.
  int kv_head = 0;
  int first_row = 0;
  int rows = 0;  // 0: this block has nothing to do.
  int split = 0;
  int splits = 1;
  KeyTiles tiles{Config::kTileKeys};

  // The teams of all splits take the tiles in turn. No address then waits for
  // a division of the live length, and memory is read nearly in order.
  int first_tile() const { return split * Config::kTeams; }
  int tile_step() const { return splits * Config::kTeams; }

  // With one team: how many of the first `count` tiles are this block's, and
  // where the i-th of those starts.
  int TilesBelow(int count) const {
    return splits == 1 ? count : CeilDiv(max(count - split, 0), splits);
  }
  int FirstKeyOf(int i) const { return tiles.FirstKey(split + i * splits); }

  // The tiles from this number on are hidden from `count` rows from `row` on.
  int TilesSeenBy(const Params& p, int row, int count) const {
    if (row >= rows) return 0;
    const int end =
        VisibleKeys(p, request, Query(p, min(row + count, rows) - 1)).end;
    const int all = CeilDiv(end, Config::kTileKeys);
    const int seen =
        all <= tiles.prefix ? all : max(all - tiles.gap, tiles.prefix);
    return Config::kProgramHides
               ? max(min(seen - tiles.skipped, tiles.count), 0)
               : seen;
  }

  int Query(const Params& p, int row) const {
    return Config::kOneQuery ? 0
                             : static_cast<unsigned>(first_row + row) / p.group;
  }
  int Head(const Params& p, int row) const {
    return kv_head * p.head_step +
           (first_row + row - Query(p, row) * p.group) * p.group_step;
  }
  Int64 Offset(const Params& p, const attention::Strided& tensor,
               int row) const {
    return RowOffset(tensor, request, Head(p, row), Query(p, row));
  }
};

// A dense call's request. One with a bad length is reported and has no keys.
template <class Config>
Request DenseRequest(const FlashLaunch& launch, int index) {
  const Params& p = launch.params;
  Request request{index, 0, p.queries,
                  Config::kLiveLengths ? LiveKeys(p, index) : p.keys,
                  p.fixed_prefix};
  if (Config::kLiveLengths && (request.keys < 0 || request.keys > p.keys)) {
    Report(launch.fault, {.instruction = launch.instruction,
                          .index = request.keys,
                          .extent = p.keys});
    request.keys = 0;
  }
  return request;
}

// Drops the first and the last tiles, as far as the score program hides them
// from every row. Whole warps call it.
template <class Config>
void DropHiddenTiles(const Params& p, Work<Config>& work) {
  using bounds::Between;
  const int first = work.Query(p, 0);
  const int last = work.Query(p, work.rows - 1);
  const int head = work.kv_head * p.head_step;
  KeyTiles& tiles = work.tiles;
  // How many tiles in a row are hidden, from `start` on, `stride` apart.
  const auto hidden_from = [&](int start, int stride) {
    int run = 0;
    for (unsigned shown = 0; shown == 0;) {
      const int own = run + threadIdx.x % 32;
      const double key =
          tiles.FirstKey(own < tiles.count ? start + stride * own : 0);
      const TilePlace place{work.request.index,
                            Between(head, head + (p.group - 1) * p.group_step),
                            Between(first, last),
                            {key, key + (Config::kTileKeys - 1)},
                            Between(Position(p, work.request, first),
                                    Position(p, work.request, last))};
      shown = __ballot_sync(kAllLanes,
                            own >= tiles.count || !Config::HidesAll(p, place));
      run += shown == 0 ? 32 : __ffs(shown) - 1;
    }
    return run;
  };
  tiles.count -= hidden_from(tiles.count - 1, -1);
  tiles.skipped = hidden_from(0, 1);
  tiles.count -= tiles.skipped;
}

struct PieceOfHead {
  unsigned head;
  unsigned piece;
};

// Orders the blocks of a dense prompt: one head after another, so that they
// share its keys in the L2 cache. The last heads go together, longest row tiles
// first, so that the multiprocessors finish together.
inline PieceOfHead PieceInTurn(unsigned turn, unsigned heads, unsigned pieces,
                               unsigned last_heads) {
  const unsigned single = heads - last_heads;
  const bool late = turn >= single * pieces;
  const unsigned within = late ? turn - single * pieces : turn;
  const unsigned size = late ? last_heads : pieces;
  return {late ? single + within % size : within / size,
          late ? within / size : within % size};
}

inline unsigned BlockInTurn(const FlashLaunch& launch, unsigned turn) {
  const unsigned kv_heads = launch.params.kv_heads;
  const unsigned pieces = launch.row_tiles * launch.splits;
  const auto [head, piece] = PieceInTurn(turn, launch.params.batch * kv_heads,
                                         pieces, launch.last_heads);
  return (head / kv_heads * pieces + piece) * kv_heads + head % kv_heads;
}

// Also waits for the previous kernel, as late as it can: what needs no global
// memory is worked out while that kernel finishes.
template <class Config>
Work<Config> FindWork(const FlashLaunch& launch, unsigned turn) {
  const Params& p = launch.params;
  Work<Config> work;
  work.block =
      Config::kPrompt && !Config::kPacked ? BlockInTurn(launch, turn) : turn;
  work.kv_head = work.block % p.kv_heads;
  const unsigned number = work.block / p.kv_heads;
  Piece piece;
  if constexpr (Config::kPacked) {
    AwaitPreviousKernel(work.kv_head, number);
    piece = launch.pieces[number];
    if (Refused(launch.verdicts) || piece.request < 0) return work;
    work.request = {piece.request, piece.first_token, piece.queries, piece.keys,
                    piece.kept_prefix};
  } else {
    const unsigned unit = number / launch.splits;
    piece = {static_cast<int>(unit / launch.row_tiles),
             static_cast<int>(unit % launch.row_tiles),
             static_cast<int>(number % launch.splits), launch.splits};
    if (Config::kLiveLengths)
      AwaitPreviousKernel(work.kv_head, piece.row_tile, piece.split);
    work.request = DenseRequest<Config>(launch, piece.request);
  }
  const int rows = work.request.queries * p.group;
  // Last rows first: under a causal mask they take longest.
  work.first_row = (CeilDiv(rows, Config::kBlockRows) - 1 - piece.row_tile) *
                   Config::kBlockRows;
  work.rows = min(rows - work.first_row, Config::kBlockRows);
  work.tiles.Cover(p, work.request, work.Query(p, 0),
                   work.Query(p, work.rows - 1));
  if constexpr (Config::kProgramHides) {
    AwaitPreviousKernel();
    DropHiddenTiles(p, work);
  }
  work.split = piece.split;
  work.splits =
      max(min(CeilDiv(work.tiles.count, Config::kTeams), piece.splits), 1);
  if (work.split >= work.splits) work.rows = 0;
  if (!Config::kLiveLengths)
    AwaitPreviousKernel(work.kv_head, work.rows, work.tiles.gap);
  return work;
}

}  // namespace graft::cuda
