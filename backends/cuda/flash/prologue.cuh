// The launch before a packed call's attention. Its first blocks check the
// indices; the last two deal the requests out as pieces, from their live
// lengths.
#pragma once

#include "graft/backends/cuda/codegen/generated.cuh"
#include "graft/backends/cuda/flash/schedule.cuh"

namespace graft::cuda {

using attention::Fault;

// Small enough to sit beside the blocks of the attention kernel.
inline constexpr int kWords = 4096;
__shared__ unsigned seen[kWords];

// Has the block visit `count` numbers, with many reads in flight, and returns
// one that this thread found repeated, or -1. Numbers outside [0, limit) do not
// count. A bitmap covers part of that range at a time.
template <int kBatch = 16, class Read, class Visit>
int FindRepeat(int count, int limit, Read read, Visit visit) {
  int repeated = -1;
  Int64 low = 0;
#pragma unroll 1
  do {
    const auto span = static_cast<unsigned>(min(limit - low, 32LL * kWords));
    __syncthreads();
    for (int word = threadIdx.x; word < CeilDiv(span, 32);
         word += kPrologueThreads)
      seen[word] = 0;
    __syncthreads();
#pragma unroll 1
    for (unsigned first = threadIdx.x; first < count;
         first += kBatch * kPrologueThreads) {
      Int64 numbers[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        numbers[i] = read(min(first + i * kPrologueThreads, count - 1U));
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + i * kPrologueThreads >= count) break;
        visit(first + i * kPrologueThreads, numbers[i]);
        const UInt64 place = static_cast<UInt64>(numbers[i]) - low;
        const unsigned bit = 1U << place % 32;
        if (place < span && (atomicOr(&seen[place / 32], bit) & bit) != 0)
          repeated = static_cast<int>(numbers[i]);
      }
    }
    low += span;
  } while (low < limit);
  return repeated;
}

inline Fault CheckPages(const Params& p, const attention::Limits& limits,
                        const Request& request) {
  int bad = -1;
  const int repeated = FindRepeat(
      limits.pages_per_request, limits.cache_rows,
      [&](int entry) { return PageOf(p, request, entry); },
      [&](int entry, Int64 page) {
        bad = CheckPage(p, limits, request, entry, page).instruction != 0
                  ? entry
                  : bad;
      });
  if (bad >= 0)
    return CheckPage(p, limits, request, bad, PageOf(p, request, bad));
  return Require(repeated < 0, attention::kPageTwice, repeated, 0,
                 request.index);
}

// Each request has a run of places, at least one for each page that it appends
// to. Those of a bad request are passed over.
inline Fault CheckAppendedPages(const Params& p,
                                const attention::Limits& limits) {
  const auto first_place = [&](int index) {
    return 2 * index +
           static_cast<unsigned>(p.query_starts[index]) / p.page_size;
  };
  const auto page_at = [&](unsigned place) -> Int64 {
    int index = 0;
#pragma unroll 1
    for (int half = 1 << (31 - __clz(p.batch)); half > 0; half /= 2) {
      if (index + half < p.batch && first_place(index + half) <= place)
        index += half;
    }
    if (CheckStarts(p, limits, index).instruction != 0) return -1;
    const Request request = FindRequest(p, index);
    return CheckRequest(p, limits, request).instruction != 0
               ? -1
               : AppendedPage(p, request, place - first_place(index));
  };
  const int repeated =
      FindRepeat<1>(2 * p.batch + limits.tokens / p.page_size,
                    limits.cache_rows, page_at, [](int, Int64) {});
  return Require(repeated < 0, attention::kPageShared, repeated, 0, 0);
}

// This thread's first fault among the requests of its block.
inline Fault CheckIndices(const Params& p, const attention::Limits& limits) {
  Fault fault;
  const auto note = [&](const Fault& found) { fault = FirstOf(fault, found); };
  for (int index = blockIdx.x; index < p.batch; index += kCheckBlocks) {
    const Fault starts = CheckStarts(p, limits, index);
    if (starts.instruction != 0) return FirstOf(fault, starts);
    const Request request = FindRequest(p, index);
    const Fault sizes = CheckRequest(p, limits, request);
    if (sizes.instruction != 0) return FirstOf(fault, sizes);
    for (int query = threadIdx.x;
         p.preparation.cos.data != nullptr && query < request.queries;
         query += kPrologueThreads) {
      note(CheckPosition(p, limits, request, query));
    }
    if (p.page_size > 0) note(CheckPages(p, limits, request));
  }
  if (limits.checks_slots && blockIdx.x == kCheckBlocks - 1) {
    const int repeated = FindRepeat(
        p.batch, limits.cache_rows, [&](int index) { return p.slots[index]; },
        [](int, Int64) {});
    note(Require(repeated < 0, attention::kSlotTwice, repeated, 0, 0));
  }
  if (AppendsToPages(p) && p.batch > 1 && blockIdx.x == kCheckBlocks - 1)
    note(CheckAppendedPages(p, limits));
  return fault;
}

inline void WriteVerdict(const PrologueLaunch& launch, Fault fault) {
  const bool failed = __syncthreads_or(fault.instruction) != 0;
  if (threadIdx.x == 0) launch.verdicts->failed[blockIdx.x] = failed;
  if (!failed) return;
  const unsigned first =
      AcrossBlock(fault.instruction != 0 ? threadIdx.x : ~0U,
                  [](unsigned a, unsigned b) { return min(a, b); });
  if (threadIdx.x != first) return;
  fault.instruction = launch.instruction;
  launch.verdicts->faults[blockIdx.x] = fault;
  if (launch.fault != nullptr) Report(launch.fault, fault);
}

struct Demand {
  Request request;
  int row_tiles = 0;
  int key_tiles = 0;
};

// Nothing for a request that the rule does not cover, or that is bad: the
// indices are not checked yet.
inline Demand Measure(const PrologueLaunch& launch, const PieceRule& rule,
                      int index) {
  const Params& p = launch.params;
  if (index >= p.batch || CheckStarts(p, launch.limits, index).instruction != 0)
    return {};
  const Request request = FindRequest(p, index);
  if (request.queries < rule.min_queries ||
      request.queries > rule.max_queries || request.keys > p.keys)
    return {};
  KeyTiles tiles(rule.tile_keys);
  tiles.Cover(p, request, 0, request.queries - 1);
  return {request, CeilDiv(request.queries * p.group, rule.block_rows),
          tiles.count};
}

// The sums of `x` over the threads before this one, and over the block.
inline int2 ScanBlock(int x) {
  __shared__ int totals[32];
  const int through = PrefixSum(x);
  __syncthreads();
  if (threadIdx.x % 32 == 31) totals[threadIdx.x / 32] = through;
  __syncthreads();
  int2 sums = {through - x, 0};
  for (int warp = 0; warp < kPrologueThreads / 32; ++warp) {
    if (warp < threadIdx.x / 32) sums.x += totals[warp];
    sums.y += totals[warp];
  }
  return sums;
}

inline void WritePieces(const PieceRule& rule, const Request& r, int splits,
                        unsigned first, int count) {
  Piece piece{r.index,
              0,
              0,
              splits,
              r.first_token,
              r.queries,
              static_cast<int>(r.keys),
              r.kept_prefix};
#pragma unroll 1
  for (unsigned at = first; at - first < count && at < rule.count; ++at) {
    rule.pieces[at] = piece;
    piece.split = piece.split + 1 == splits ? 0 : piece.split + 1;
    piece.row_tile += piece.split == 0;
  }
}

inline void DealPieces(const PrologueLaunch& launch, const PieceRule& rule) {
  const int batch = launch.params.batch;
  Demand own;
  Int64 work = 0;
#pragma unroll 1
  for (int first = 0; first < batch; first += kPrologueThreads) {
    own = Measure(launch, rule, first + threadIdx.x);
    work += Int64{own.row_tiles} * own.key_tiles;
  }
  const float total = AcrossBlock(static_cast<float>(work),
                                  [](float a, float b) { return a + b; });
  // The small excess keeps an exact share from rounding down.
  const float pieces_per_tile =
      __fdividef(rule.balanced_pieces * 1.0001F, fmaxf(total, 1));
  unsigned dealt = 0;
  // Split requests go first, so that the others' blocks hide their merges.
#pragma unroll 1
  for (int unsplit = 0; unsplit < 2; ++unsplit) {
#pragma unroll 1
    for (int first = 0; first < batch; first += kPrologueThreads) {
      if (batch > kPrologueThreads)
        own = Measure(launch, rule, first + threadIdx.x);
      const int share = rule.balanced_pieces > 0
                            ? static_cast<int>(own.key_tiles * pieces_per_tile)
                            : rule.max_splits;
      const int splits =
          max(min(min(share, CeilDiv(own.key_tiles, rule.split_tiles)),
                  rule.max_splits),
              1);
      const int count = (splits == 1) == unsplit ? own.row_tiles * splits : 0;
      const int2 sums = ScanBlock(count);
      WritePieces(rule, own.request, splits, dealt + sums.x, count);
      dealt += sums.y;
    }
  }
#pragma unroll 1
  for (Int64 i = Int64{dealt} + threadIdx.x; i < rule.count;
       i += kPrologueThreads)
    rule.pieces[i].request = -1;
}

inline void Prologue(const PrologueLaunch& launch) {
  AwaitPreviousKernel();
  if (blockIdx.x >= kCheckBlocks) {
    const PieceRule& rule = blockIdx.x == kCheckBlocks ? launch.short_requests
                                                       : launch.long_requests;
    if (rule.count > 0) DealPieces(launch, rule);
    return;
  }
  WriteVerdict(launch, CheckIndices(launch.params, launch.limits));
}

}  // namespace graft::cuda
