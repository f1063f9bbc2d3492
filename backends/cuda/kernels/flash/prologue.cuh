// The launch before a packed call's attention. Its first blocks check the
// indices; the last two deal the requests out as pieces, from their live
// lengths.
#pragma once

#include "graft/backends/cuda/kernels/flash/schedule.cuh"
#include "graft/backends/cuda/kernels/step.cuh"

namespace graft::cuda {

using attention::Fault;

// Small enough to sit beside the blocks of the attention kernel.
inline constexpr int kWords = 4096;
__shared__ unsigned seen[kWords];

// Calls `twice(number)` if the block finds one of `count` numbers repeated.
// Those outside [0, limit) are ignored. A bitmap covers part of that range at
// a time.
template <class Read, class Twice>
void FindRepeats(int count, int limit, Read read, Twice twice) {
  for (Int64 first = 0; first < limit; first += 32 * kWords) {
    const int span = static_cast<int>(min(limit - first, 32LL * kWords));
    __syncthreads();
    for (int word = threadIdx.x; word < CeilDiv(span, 32); word += blockDim.x)
      seen[word] = 0;
    __syncthreads();
    for (int i = threadIdx.x; i < count; i += blockDim.x) {
      const Int64 number = read(i);
      if (number < first || number >= first + span) continue;
      const unsigned bit = 1U << (number - first) % 32;
      if ((atomicOr(&seen[(number - first) / 32], bit) & bit) != 0)
        twice(number);
    }
  }
}

// This thread's first fault among the requests of its block.
inline Fault CheckIndices(const Params& p, const attention::Limits& limits) {
  Fault fault;
  const auto note = [&](const Fault& found) { fault = FirstOf(fault, found); };
  for (int index = blockIdx.x; index < p.batch; index += kCheckBlocks) {
    const Fault starts = CheckStarts(p, limits, index);
    if (starts.step != 0) return FirstOf(fault, starts);
    const Request request = FindRequest(p, index);
    const Fault sizes = CheckRequest(p, limits, request);
    if (sizes.step != 0) return FirstOf(fault, sizes);
    for (int query = threadIdx.x;
         p.preparation.cos.data != nullptr && query < request.queries;
         query += blockDim.x) {
      note(CheckPosition(p, limits, request, query));
    }
    if (p.page_size == 0) continue;
    for (int entry = threadIdx.x; entry < limits.pages_per_request;
         entry += blockDim.x)
      note(CheckPage(p, limits, request, entry));
    FindRepeats(
        limits.pages_per_request, limits.cache_rows,
        [&](int entry) { return PageOf(p, request, entry); },
        [&](Int64 page) { note({1, attention::kPageTwice, page, 0, index}); });
  }
  if (limits.checks_slots && blockIdx.x == kCheckBlocks - 1) {
    FindRepeats(
        p.batch, limits.cache_rows, [&](int index) { return p.slots[index]; },
        [&](Int64 slot) { note({1, attention::kSlotTwice, slot}); });
  }
  return fault;
}

inline void WriteVerdict(const PrologueLaunch& launch, Fault fault) {
  const bool failed = __syncthreads_or(fault.step) != 0;
  if (threadIdx.x == 0) launch.verdicts->failed[blockIdx.x] = failed;
  if (!failed) return;
  const unsigned first =
      AcrossBlock(fault.step != 0 ? threadIdx.x : ~0U,
                  [](unsigned a, unsigned b) { return min(a, b); });
  if (threadIdx.x != first) return;
  fault.step = launch.step;
  launch.verdicts->faults[blockIdx.x] = fault;
  if (launch.fault != nullptr) Report(launch.fault, fault);
}

// The row tiles and key tiles of a request that a rule covers. The indices are
// not checked yet, so a bad request counts for nothing.
inline int2 Measure(const PrologueLaunch& launch, const PieceRule& rule,
                    int index) {
  const Params& p = launch.params;
  if (index >= p.batch || CheckStarts(p, launch.limits, index).step != 0)
    return {};
  const Request request = FindRequest(p, index);
  if (request.queries < rule.min_queries ||
      request.queries > rule.max_queries || request.keys > p.keys)
    return {};
  KeyTiles tiles(rule.tile_keys);
  tiles.Cover(p, request, 0, request.queries - 1);
  return {CeilDiv(request.queries * p.group, rule.block_rows), tiles.count};
}

// The sums of `x` over the threads before this one, and over the block.
inline int2 ScanBlock(int x) {
  __shared__ int totals[32];
  const int through = PrefixSum(x);
  __syncthreads();
  if (threadIdx.x % 32 == 31) totals[threadIdx.x / 32] = through;
  __syncthreads();
  int2 sums = {through - x, 0};
  for (int warp = 0; warp < blockDim.x / 32; ++warp) {
    if (warp < threadIdx.x / 32) sums.x += totals[warp];
    sums.y += totals[warp];
  }
  return sums;
}

inline void DealPieces(const PrologueLaunch& launch, const PieceRule& rule) {
  const int batch = launch.params.batch;
  const int2 own = Measure(launch, rule, threadIdx.x);
  const auto measure = [&](int index) {
    return index < blockDim.x ? own : Measure(launch, rule, index);
  };
  const Int64 total = RowSum(batch, [&](Int64 index) {
    const int2 size = measure(static_cast<int>(index));
    return Int64{size.x} * size.y;
  });
  // The small excess keeps an exact share from rounding down.
  const float pieces_per_tile =
      rule.balanced_pieces * 1.0001F / static_cast<float>(max(total, 1LL));
  unsigned dealt = 0;
  for (int first = 0; first < batch; first += blockDim.x) {
    const int index = first + threadIdx.x;
    const int2 size = measure(index);
    const int share = rule.balanced_pieces > 0
                          ? static_cast<int>(size.y * pieces_per_tile)
                          : rule.max_splits;
    const int splits = max(
        min(min(share, CeilDiv(size.y, rule.split_tiles)), rule.max_splits), 1);
    const int2 sums = ScanBlock(size.x * splits);
    unsigned at = dealt + sums.x;
    for (int row_tile = 0; row_tile < size.x; ++row_tile) {
      for (int split = 0; split < splits && at < rule.count; ++split)
        rule.pieces[at++] = {index, row_tile, split, splits};
    }
    dealt += sums.y;
  }
  for (Int64 i = Int64{dealt} + threadIdx.x; i < rule.count; i += blockDim.x)
    rule.pieces[i] = {};
}

inline void Prologue(const PrologueLaunch& launch) {
  AwaitPreviousKernel();
  if (blockIdx.x >= kCheckBlocks) {
    const PieceRule& rule = blockIdx.x == kCheckBlocks ? launch.short_requests
                                                       : launch.long_requests;
    if (rule.count > 0) DealPieces(launch, rule);
    return;
  }
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < launch.counter_count;
       i += kCheckBlocks * blockDim.x)
    launch.counters[i] = 0;
  WriteVerdict(launch, CheckIndices(launch.params, launch.limits));
}

}  // namespace graft::cuda
