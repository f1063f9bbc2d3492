// From a warp's softmax states straight to the output, for a block of one team
// whose sums lie in the order of their channels.
#pragma once

#include "graft/backends/cuda/kernels/flash/finish.cuh"
#include "graft/backends/cuda/kernels/flash/prepare.cuh"

namespace graft::cuda {

#if __CUDA_ARCH__ >= 800

struct ChannelsInOrder {
  static int Channel(int group, int column) { return KeyInTile(group, column); }
};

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

// Writes this lane's part of a row; `to` is null for a row of padding.
template <class Config>
void WriteRow(Int64 channel_stride, const Outputs<Config>& sums, int half,
              float gain, bool zero, typename Config::Element* to) {
  using Element = typename Config::Element;
  const auto output = [&](int group, int column) {
    return sums.at[group][2 * half + column] * gain;
  };
  constexpr int kGroups = (Config::kValueDim + 7) / 8;
  if constexpr (Config::kOutputCopyBytes == 16) {
#pragma unroll
    for (int first = 0; first < kGroups; first += 4) {
      const auto pair = [&](int group) {
        return group >= kGroups || zero
                   ? 0
                   : PackPair<Element>(output(group, 0), output(group, 1));
      };
      const uint4 eight = TransposeQuad(
          {pair(first), pair(first + 1), pair(first + 2), pair(first + 3)});
      if (to != nullptr && first + QuadLane() < kGroups)
        __stwb(reinterpret_cast<uint4*>(to) + first + QuadLane(), eight);
    }
  } else {
#pragma unroll
    for (int i = 0; i < 2 * kGroups; ++i) {
      const int channel = KeyInTile(i / 2, i % 2);
      if (to != nullptr && channel < Config::kValueDim)
        to[channel * channel_stride] =
            Narrow<Element>(zero ? 0 : output(i / 2, i % 2));
    }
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
  unsigned empty_rows = 0;
#pragma unroll
  for (int half = 0; half < Outputs<Config>::kHalves; ++half) {
    const bool real = first_row + RowInWarp(half) < work.rows;
    const int row = min(first_row + RowInWarp(half), work.rows - 1);
    StateSlice state{.greatest = softmax.greatest(half),
                     .total = softmax.Total(half)};
    const float gain = AddSink(p, work, row, state);
    if (real && QuadLane() == 0) WriteLogSumExp(p, work, row, state);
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
    if (empty_rows != 0) WriteMeans(p, work, first_row, empty_rows);
  }
}

#endif

}  // namespace graft::cuda
