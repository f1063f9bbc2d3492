// Merges splits in a launch of its own, where one block would take too long.
#pragma once

#include "graft/backends/cuda/flash/finish.cuh"
#include "graft/backends/cuda/flash/score_policy.cuh"

namespace graft::cuda {

// Merges the states of lanes that are a multiple of `apart` from each other.
inline void MergeAcrossLanes(int apart, StateSlice& state) {
  const float own = state.greatest;
  for (int distance = apart; distance < 32; distance *= 2)
    state.greatest = fmaxf(
        state.greatest, __shfl_xor_sync(kAllLanes, state.greatest, distance));
  const float weight = FastExp(own - ShiftFor(state.greatest));
  state.total *= weight;
#pragma unroll
  for (float& sum : state.sums) sum *= weight;
  for (int distance = apart; distance < 32; distance *= 2) {
    state.total += __shfl_xor_sync(kAllLanes, state.total, distance);
#pragma unroll
    for (float& sum : state.sums)
      sum += __shfl_xor_sync(kAllLanes, sum, distance);
  }
}

// It has a block for each piece and KV head. The blocks of a row tile share its
// slices of four channels, and several lanes share the splits of each slice.
template <class Config>
void MergeApart(const FlashLaunch& launch) {
  constexpr unsigned kSlices = (Config::kValueDim + 3) / 4;
  const Work<Config> work = FindWork<Config>(launch, blockIdx.x);
  if (!Accepted<Config>(launch) || work.rows == 0 || work.splits == 1) return;
  const Partials<Config> partials(launch, work);
  const unsigned lanes = MergeLanes(work.splits);
  const unsigned warp_slices = 32 / lanes;
  const unsigned first_split = threadIdx.x % 32 / warp_slices;
  const unsigned slices = work.rows * kSlices;
#pragma unroll 1
  for (unsigned first =
           (threadIdx.x / 32 * work.splits + work.split) * warp_slices;
       first < slices;
       first += Config::kThreads / 32 * work.splits * warp_slices) {
    const unsigned wanted = first + threadIdx.x % warp_slices;
    const unsigned slice = min(wanted, slices - 1);
    const int row = slice / kSlices;
    const int channel = slice % kSlices * 4;
    const int count = CeilDiv(work.splits - first_split, lanes);
    const auto read = [&](int i) {
      return ReadSlice<Config>(partials.Row(first_split + i * lanes, row),
                               channel);
    };
    StateSlice state = work.splits <= kMergeBatch / 4
                           ? MergeStates<kMergeBatch / 4>(count, read)
                       : work.splits <= lanes * (kMergeBatch / 2)
                           ? MergeStates<kMergeBatch / 2>(count, read)
                           : MergeStates<kMergeBatch>(count, read);
    MergeAcrossLanes(warp_slices, state);
    if (first_split == 0 && wanted < slices)
      WriteOutput(launch.params, work, row, channel, state);
  }
}

}  // namespace graft::cuda
