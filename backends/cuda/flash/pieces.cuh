// Cuts the requests of a packed call into pieces, by their live lengths. The
// indices are not checked yet, so nothing here trusts them.
#pragma once

#include "graft/backends/cuda/flash/key_tiles.cuh"
#include "graft/backends/cuda/flash/launch.h"
#include "graft/backends/cuda/tile/scalar.cuh"

namespace graft::cuda {

// The low half of an entry, which is all of a valid one. It bypasses the L1
// cache, so it needs no AwaitPreviousKernel if its writer is known to be done.
inline int ReadIndex(const attention::Indices& indices, Int64 offset) {
  return __ldcg(static_cast<const int*>(indices.data) +
                (indices.wide ? 2 * offset : offset));
}

struct Demand {
  Request request;
  int row_tiles = 0;
  int key_tiles = 0;

  float work() const { return static_cast<float>(row_tiles) * key_tiles; }

  // Its share of `pieces`, if `total` is the work of all requests.
  int Splits(const PieceRule& rule, int pieces, float total) const {
    // The small excess keeps an exact share from rounding down.
    const float pieces_per_tile = __fdividef(pieces * 1.0001F, fmaxf(total, 1));
    const int share = pieces > 0 ? static_cast<int>(key_tiles * pieces_per_tile)
                                 : rule.max_splits;
    return max(
        min(min(share, CeilDiv(key_tiles, rule.split_tiles)), rule.max_splits),
        1);
  }

  Piece FirstPiece(int splits) const {
    return {request.index,
            0,
            0,
            splits,
            request.first_token,
            request.queries,
            static_cast<int>(request.keys),
            request.kept_prefix};
  }
};

// Nothing for a request that the rule does not cover, or whose tokens or keys
// would lie outside their tensors.
template <bool kKeepsPrefix = true>
Demand Measure(const Params& p, const attention::Limits& limits,
               const PieceRule& rule, int index) {
  // No branch comes before the loads, so that those of several calls overlap.
  const int own = min(index, p.batch - 1);
  const auto entry = [&](const attention::Indices& starts, Int64 i) {
    return static_cast<unsigned>(ReadIndex(starts, i * starts.stride));
  };
  const unsigned first = entry(p.query_starts, own);
  const unsigned end = entry(p.query_starts, own + 1);
  const unsigned keys = entry(p.key_starts, own + 1) - entry(p.key_starts, own);
  const Int64 kept =
      kKeepsPrefix && p.kept_prefix.data != nullptr ? p.kept_prefix[own] : 0;
  const int queries = end - first;
  const int capacity = limits.has_past && limits.cache_rows == 0 ? 0 : p.keys;
  if (index != own || first > end || end > limits.tokens || keys > capacity ||
      kept < 0 || queries < rule.min_queries || queries > rule.max_queries)
    return {};
  const Request request{index, static_cast<int>(first), queries, keys,
                        static_cast<int>(min(kept, Int64{keys}))};
  KeyTiles tiles(rule.tile_keys);
  tiles.Cover(p, request, 0, queries - 1);
  return {request, CeilDiv(queries * p.group, rule.block_rows), tiles.count};
}

// The piece of that number in the prologue's order, and the `count` of all, if
// each request has one row tile and each lane at most `kPerLane` requests.
// Whole warps call it.
template <int kPerLane>
Piece DealOwnPiece(const FlashLaunch& launch, unsigned number,
                   unsigned& count) {
  const unsigned lane = threadIdx.x % 32;
  Demand own[kPerLane];
  float work = 0;
  float longest = 0;
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    own[i] = Measure<false>(launch.params, launch.limits, launch.rule,
                            lane * kPerLane + i);
    work += own[i].work();
    longest = fmaxf(longest, own[i].work());
  }
  const float total = SumAcrossLanes(work);
  const PieceRule& rule = launch.rule;
  const bool uneven =
      MaxAcrossLanes(longest) * launch.params.batch > 1.125F * total;
  const int pieces = uneven && total > rule.long_batch_tiles
                         ? rule.balanced_pieces
                         : rule.first_pieces;
  // The low half counts the pieces of split requests, the high half the others.
  const auto tally = [](int splits) { return splits == 1 ? 1 << 16 : splits; };
  int splits[kPerLane];
  unsigned sum = 0;
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    splits[i] = own[i].row_tiles * own[i].Splits(rule, pieces, total);
    sum += tally(splits[i]);
  }
  unsigned before = PrefixSum(sum);
  const unsigned all = __shfl_sync(kAllLanes, before, 31);
  before -= sum;
  count = (all & 0xffff) + (all >> 16);
  Piece piece;
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const unsigned first =
        splits[i] == 1 ? (all & 0xffff) + (before >> 16) : before & 0xffff;
    if (number - first < splits[i]) {
      piece = own[i].FirstPiece(splits[i]);
      piece.split = number - first;
    }
    before += tally(splits[i]);
  }
  const int owner = __ffs(__ballot_sync(kAllLanes, piece.request >= 0)) - 1;
  const auto share = [&](int x) { return __shfl_sync(kAllLanes, x, owner); };
  return {share(piece.request),     0,
          share(piece.split),       share(piece.splits),
          share(piece.first_token), share(piece.queries),
          share(piece.keys),        share(piece.kept_prefix)};
}

}  // namespace graft::cuda
