// The launch before a packed call's attention. Its first blocks check the
// indices and open the counters; any others deal the requests out as pieces.
#pragma once

#include "graft/backends/cuda/codegen/generated.cuh"
#include "graft/backends/cuda/flash/pieces.cuh"
#include "graft/backends/cuda/tile/counter.cuh"
#include "graft/backends/cuda/tile/fault.cuh"
#include "graft/backends/cuda/tile/ptx.cuh"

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
inline Fault CheckIndices(const Params& p, const attention::Limits& limits,
                          int blocks) {
  Fault fault;
  const auto note = [&](const Fault& found) { fault = FirstOf(fault, found); };
  for (int index = blockIdx.x; index < p.batch; index += blocks) {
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
  if (limits.checks_slots && blockIdx.x == blocks - 1) {
    const int repeated = FindRepeat(
        p.batch, limits.cache_rows, [&](int index) { return p.slots[index]; },
        [](int, Int64) {});
    note(Require(repeated < 0, attention::kSlotTwice, repeated, 0, 0));
  }
  if (AppendsToPages(p) && p.batch > 1 && blockIdx.x == blocks - 1)
    note(CheckAppendedPages(p, limits));
  return fault;
}

inline void WriteVerdict(const PrologueLaunch& launch, Fault fault) {
  const bool failed = __syncthreads_or(fault.instruction) != 0;
  // The first block also answers for those that were not launched.
  if (threadIdx.x == blockIdx.x ||
      (blockIdx.x == 0 && threadIdx.x >= launch.check_blocks &&
       threadIdx.x < kCheckBlocks))
    launch.verdicts->failed[threadIdx.x] = failed && threadIdx.x == blockIdx.x;
  if (!failed) return;
  const unsigned first =
      AcrossBlock(fault.instruction != 0 ? threadIdx.x : ~0U,
                  [](unsigned a, unsigned b) { return min(a, b); });
  if (threadIdx.x != first) return;
  fault.instruction = launch.instruction;
  launch.verdicts->faults[blockIdx.x] = fault;
  if (launch.fault != nullptr) Report(launch.fault, fault);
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

inline void WritePieces(const PieceRule& rule, Piece piece, unsigned first,
                        int count) {
#pragma unroll 1
  for (unsigned at = first; at - first < count && at < rule.count; ++at) {
    rule.pieces[at] = piece;
    piece.split = piece.split + 1 == piece.splits ? 0 : piece.split + 1;
    piece.row_tile += piece.split == 0;
  }
}

inline void DealPieces(const PrologueLaunch& launch, const PieceRule& rule) {
  const int batch = launch.params.batch;
  Demand own;
  float work = 0;
#pragma unroll 1
  for (int first = 0; first < batch; first += kPrologueThreads) {
    own = Measure(launch.params, launch.limits, rule, first + threadIdx.x);
    work += own.work();
  }
  const float total = AcrossBlock(work, [](float a, float b) { return a + b; });
  unsigned dealt = 0;
  // Split requests go first, so that the others' blocks hide their merges.
#pragma unroll 1
  for (int unsplit = 0; unsplit < 2; ++unsplit) {
#pragma unroll 1
    for (int first = 0; first < batch; first += kPrologueThreads) {
      if (batch > kPrologueThreads)
        own = Measure(launch.params, launch.limits, rule, first + threadIdx.x);
      const int splits = own.Splits(rule, rule.balanced_pieces, total);
      const int count = (splits == 1) == unsplit ? own.row_tiles * splits : 0;
      const int2 sums = ScanBlock(count);
      WritePieces(rule, own.FirstPiece(splits), dealt + sums.x, count);
      dealt += sums.y;
    }
  }
#pragma unroll 1
  for (Int64 i = Int64{dealt} + threadIdx.x; i < rule.count;
       i += kPrologueThreads)
    rule.pieces[i].request = -1;
}

inline void Prologue(const PrologueLaunch& launch) {
  if (!launch.holds_next) LetNextKernelStart();
  AwaitPreviousKernelAlone();
  LetNextKernelStart();
  const int checks = launch.check_blocks;
  if (blockIdx.x >= checks) {
    DealPieces(launch, blockIdx.x == checks ? launch.short_requests
                                            : launch.long_requests);
    return;
  }
  for (int i = blockIdx.x * kPrologueThreads + threadIdx.x;
       i < launch.counter_count; i += checks * kPrologueThreads)
    Counter::OpenAhead(launch.counters + i);
  WriteVerdict(launch, CheckIndices(launch.params, launch.limits, checks));
}

}  // namespace graft::cuda
