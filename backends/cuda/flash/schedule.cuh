// Maps a block to its work, from lengths that are read on the device.
#pragma once

#include "graft/backends/cuda/flash/element_survey.cuh"
#include "graft/backends/cuda/flash/pieces.cuh"
#include "graft/backends/cuda/tile/fault.cuh"
#include "graft/backends/cuda/tile/ptx.cuh"

namespace graft::cuda {

// Whether the prologue found a bad index. Whole warps call it.
inline bool Refused(const Verdicts* verdicts) {
  static_assert(kCheckBlocks == 4 * 32);
  const int4 failed =
      reinterpret_cast<const int4*>(verdicts->failed)[threadIdx.x % 32];
  return __any_sync(kAllLanes, failed.x | failed.y | failed.z | failed.w);
}

template <class Config>
struct Work {
  Request request;
  unsigned block = 0;  // Its number in the launch.
  int kv_head = 0;
  int first_row = 0;
  int rows = 0;  // 0: this block has nothing to do.
  int split = 0;
  int splits = 1;
  unsigned turns = 0;  // Of all blocks, if they deal for themselves.
  KeyTiles tiles{Config::kTileKeys};
  const TilePlan* plans = nullptr;  // Config::kPlans, if there was a survey.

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
    return Config::kProgramHides || Config::kSurveyed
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
  TilePlan PlanOf(int part) const {
    return Config::kSurveyed && plans != nullptr
               ? plans[part]
               : TilePlan{0, tiles.skipped + tiles.count};
  }
  TilePlace PlaceOfTile(const Params& p, int tile) const {
    const int head = kv_head * p.head_step;
    const int key = tiles.FirstKey(tile);
    return PlaceOf(
        p, request, {head, head + (p.group - 1) * p.group_step},
        {Query(p, 0), Query(p, rows - 1)},
        {key, key + min(tiles.key_end - key, Config::kTileKeys) - 1});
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
  Request request = Config::kListed
                        ? ListedRequest(p, index)
                        : Request{index, 0, p.queries, p.keys, p.fixed_prefix};
  if (!Config::kLiveLengths) return request;
  const Int64 live = LiveKeys(p, request.index);
  if (!Config::kListed) request.keys = live;
  if (live < 0 || live > p.keys) {
    Report(
        launch.fault,
        {.instruction = launch.instruction, .index = live, .extent = p.keys});
    request.keys = 0;
  }
  return request;
}

// Drops the first and the last tiles, as far as the score program hides them
// from every row. Whole warps call it.
template <class Config>
void DropHiddenTiles(const Params& p, Work<Config>& work) {
  const IndexSurvey<Config> survey(p);
  const Bounds score = {-bounds::Infinite(), bounds::Infinite(), 1};
  KeyTiles& tiles = work.tiles;
  // How many tiles in a row are hidden, from `start` on, `stride` apart.
  const auto hidden_from = [&](int start, int stride) {
    int run = 0;
    for (unsigned shown = 0; shown == 0;) {
      const int own = run + threadIdx.x % 32;
      const bool hidden =
          own < tiles.count &&
          survey.Program(work.PlaceOfTile(p, start + stride * own), score)
                  .high == -bounds::Infinite();
      shown = __ballot_sync(kAllLanes, !hidden);
      run += shown == 0 ? 32 : __ffs(shown) - 1;
    }
    return run;
  };
  tiles.count -= hidden_from(tiles.count - 1, -1);
  tiles.skipped = hidden_from(0, 1);
  tiles.count -= tiles.skipped;
}

// Drops the tiles that no part of the rows needs.
template <class Config>
void FollowPlans(Work<Config>& work) {
  int first = work.tiles.count;
  int end = 0;
#pragma unroll
  for (int part = 0; part < Config::kPlans; ++part) {
    first = min(first, work.plans[part].first);
    end = max(end, work.plans[part].end);
  }
  work.tiles.skipped = first;
  work.tiles.count = max(end - first, 0);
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
    if constexpr (Config::kDealtPerLane > 0) {
      // The prologue has started, so the indices have been written.
      LetNextKernelStart();
      piece = DealOwnPiece<Config::kDealtPerLane>(launch, number, work.turns);
      work.turns *= p.kv_heads;
    } else {
      AwaitPreviousKernel(work.kv_head, number);
      piece = launch.rule.pieces[number];
      if (Refused(launch.verdicts)) return work;
    }
    if (piece.request < 0) return work;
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
  if (Config::kProgramHides || Config::kSurveyed) AwaitPreviousKernel();
  if (Config::kSurveyed && launch.plans != nullptr) {
    work.plans =
        launch.plans +
        (number / launch.splits * p.kv_heads + work.kv_head) * Config::kPlans;
    FollowPlans(work);
  } else if constexpr (Config::kProgramHides) {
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

// Blocks that deal for themselves start beside the prologue. They read what is
// safe at any indices, and write nothing until this says so.
template <class Config>
bool Accepted(const FlashLaunch& launch) {
  if (Config::kDealtPerLane == 0) return true;
  AwaitPreviousKernelAlone();
  return !Refused(launch.verdicts);
}

}  // namespace graft::cuda
