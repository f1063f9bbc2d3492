// From a warp's softmax states straight to the output, for a block of one team
// whose sums lie in the order of their channels.
#pragma once

#include "graft/backends/cuda/flash/finish.cuh"
#include "graft/backends/cuda/flash/prepare.cuh"

namespace graft::cuda {

#if __CUDA_ARCH__ >= 800

// Writes the mean of the live values to the rows whose bit is set. Whole warps
// call it.
template <class Config>
void WriteMeans(const Params& p, const Work<Config>& work, int first_row,
                unsigned rows) {
  using Element = typename Config::Element;
  const auto* values = static_cast<const typename Config::Cache*>(p.value.data);
  WarpVector<Config::kValueDim> sums;
#pragma unroll 4
  for (int key = 0; key < work.request.keys; ++key) {
    const auto* row =
        values + CacheOffset(p, p.value, work.request, work.kv_head, key);
    sums.ForEach([&](float& sum, int channel) {
      sum += ToFloat(row[channel * p.value.channel]);
    });
  }
  const float keys = max(static_cast<int>(work.request.keys), 1);
#pragma unroll 1
  for (; rows != 0; rows &= rows - 1) {
    Element* to = static_cast<Element*>(p.output.data) +
                  work.Offset(p, p.output, first_row + __ffs(rows) - 1);
    sums.ForEach([&](float sum, int channel) {
      to[channel * p.output.channel] = Narrow<Element>(__fdividef(sum, keys));
    });
  }
}

// `first_row` is the warp's. All threads of the team call it.
template <class Config>
void FinishRows(const FlashLaunch& launch, const Work<Config>& work,
                int first_row, OnlineSoftmax<Config>& softmax) {
  const Params& p = launch.params;
  if (work.splits > 1) {
    const Partials<Config> partials(launch, work);
    softmax.template Store<ChannelsInOrder>(partials.Row(work.split, first_row),
                                            work.rows - first_row);
    MergeIfLast(launch, work, partials);
    return;
  }
  const bool leads = ChannelPart<Config>() == 0;
  unsigned empty_rows = 0;
#pragma unroll
  for (int half = 0; half < Outputs<Config>::kHalves; ++half) {
    const bool real = first_row + RowInWarp(half) < work.rows;
    const int row = min(first_row + RowInWarp(half), work.rows - 1);
    StateSlice state{.greatest = softmax.greatest(half),
                     .total = softmax.Total(half)};
    const float gain = AddSink(p, work, row, state);
    if (real && leads && QuadLane() == 0) WriteLogSumExp(p, work, row, state);
    const bool averaged = Config::kMeanOfEmptyRows && real && state.total == 0;
    empty_rows |= unsigned{averaged} << RowInWarp(half);
    auto* to = static_cast<typename Config::Element*>(p.output.data) +
               work.Offset(p, p.output, row);
    WriteRow<Config>(p.output.channel, softmax.sums(), half,
                     __fdividef(gain, state.total), GivesZero(p, state),
                     real && !averaged ? to : nullptr);
  }
  if constexpr (Config::kMeanOfEmptyRows) {
    empty_rows = __reduce_or_sync(kAllLanes, empty_rows);
    if (leads && empty_rows != 0) WriteMeans(p, work, first_row, empty_rows);
  }
}

#endif

}  // namespace graft::cuda
