// From the softmax states of a block's teams to the output.
#pragma once

#include "graft/backends/cuda/kernels/flash/core_math.cuh"
#include "graft/backends/cuda/kernels/flash/softmax.cuh"

namespace graft::cuda {

// Gives every live key the same weight.
template <class Config>
void AverageValues(const Params& p, const Work<Config>& work, int channel,
                   StateSlice& state) {
  const auto* values = static_cast<const typename Config::Cache*>(p.value.data);
#pragma unroll 1
  for (int key = 0; key < work.request.keys; ++key) {
    const auto* row =
        values + CacheOffset(p, p.value, work.request, work.kv_head, key);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      state.sums[i] += ToFloat(
          row[min(channel + i, Config::kValueDim - 1) * p.value.channel]);
  }
  state.total = work.request.keys;
}

// Adds the sink, which the splits leave out so that it counts once; normalises;
// and writes four channels.
template <class Config>
void WriteOutput(const Params& p, const Work<Config>& work, int row,
                 int channel, StateSlice state) {
  using Element = typename Config::Element;
  float gain = 1;
  if (p.sinks.data != nullptr || p.zero_sink) {
    const float sink =
        p.sinks.data != nullptr ? p.sinks.At(work.Head(p, row)) : 0;
    const float greatest = fmaxf(state.greatest, sink);
    gain = FastExp(state.greatest - ShiftFor(greatest));
    state.total = state.total * gain + FastExp(sink - ShiftFor(greatest));
    state.greatest = greatest;
  }
  if (p.log_sum_exp.data != nullptr && channel == 0) {
    static_cast<float*>(
        p.log_sum_exp.data)[work.Offset(p, p.log_sum_exp, row)] =
        ShiftFor(state.greatest) + logf(state.total);
  }
  if (Config::kMeanOfEmptyRows && state.total == 0) {
    AverageValues(p, work, channel, state);
    gain = 1;
  }
  const bool zero =
      state.total == 0
          ? p.empty_row != attention::kEmptyIsNan || p.keys == 0
          : state.total != state.total && p.empty_row == attention::kNanIsZero;
  gain /= state.total;
  Four<Element> result;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float scale =
        Config::kScaledCache
            ? p.value_scale.At(work.kv_head,
                               min(channel + i, Config::kValueDim - 1))
            : 1;
    result.at[i] = Narrow<Element>(zero ? 0 : state.sums[i] * gain * scale);
  }
  Element* to = static_cast<Element*>(p.output.data) +
                work.Offset(p, p.output, row) + channel * p.output.channel;
  if (Config::kValueDim % 4 == 0 && p.output.channel == 1 &&
      reinterpret_cast<UInt64>(to) % sizeof(result) == 0) {
    *reinterpret_cast<Four<Element>*>(to) = result;
    return;
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (channel + i < Config::kValueDim)
      to[i * p.output.channel] = result.at[i];
  }
}

// Merges `count` states of each of `rows` rows, stored as [count, stride rows],
// and calls `use(row, channel, state)` for every four channels.
template <class Config, class Use>
void MergeRows(const float* states, int count, int stride, int rows, Use use) {
  constexpr int kSlices = (Config::kValueDim + 3) / 4;
  constexpr int kState = kStateFloats<Config>;
#pragma unroll 1
  for (int i = threadIdx.x; i < rows * kSlices; i += Config::kThreads) {
    const int row = i / kSlices;
    const int channel = i % kSlices * 4;
    use(row, channel,
        MergeStates<Config>(states + row * kState, count, stride * kState,
                            channel));
  }
}

// The partial states of one of the splits that this block's rows are in.
template <class Config>
float* PartialsOf(const FlashLaunch& launch, const Work<Config>& work,
                  int split) {
  const Int64 block =
      blockIdx.x + Int64{split - work.split} * launch.params.kv_heads;
  return launch.partials + block * launch.partial_rows * kStateFloats<Config>;
}

// Fetches as many rows of all splits as fit in shared memory at once, so that
// the merge waits for global memory once and not once a split.
template <class Config>
void MergeSplits(const FlashLaunch& launch, const Work<Config>& work,
                 float* shared) {
  constexpr int kState = kStateFloats<Config>;
  const int most_rows = Config::kMergeStates / work.splits;
  for (int first = 0; first < work.rows; first += most_rows) {
    const int rows = min(most_rows, work.rows - first);
    if (first > 0) __syncthreads();
    for (int split = threadIdx.x / 32; split < work.splits;
         split += Config::kThreads / 32) {
      const float* from = PartialsOf(launch, work, split) + first * kState;
      for (int i = threadIdx.x % 32 * 4; i < rows * kState; i += 32 * 4) {
        CopyChunk<16>(
            reinterpret_cast<char*>(shared + split * rows * kState + i),
            reinterpret_cast<const char*>(from + i), true);
      }
    }
    CommitCopies();
    AwaitCopies<0>();
    __syncthreads();
    MergeRows<Config>(shared, work.splits, rows, rows,
                      [&](int row, int channel, const StateSlice& state) {
                        WriteOutput(launch.params, work, first + row, channel,
                                    state);
                      });
  }
}

// `shared` holds the teams' states, as [teams, block rows]. With several splits
// each block leaves its part in global memory, and the last to arrive merges
// them in a fixed order: the bits do not depend on which block that is.
template <class Config>
void Finish(const FlashLaunch& launch, const Work<Config>& work,
            float* shared) {
  MergeRows<Config>(
      shared, Config::kTeams, Config::kBlockRows, work.rows,
      [&](int row, int channel, const StateSlice& state) {
        if (work.splits == 1)
          return WriteOutput(launch.params, work, row, channel, state);
        float* partial =
            PartialsOf(launch, work, work.split) + row * kStateFloats<Config>;
        *reinterpret_cast<float4*>(partial + channel) = {
            state.sums[0], state.sums[1], state.sums[2], state.sums[3]};
        if (channel == 0)
          *reinterpret_cast<float4*>(partial + Config::kPaddedValueDim) = {
              state.greatest, state.total, 0, 0};
      });
  if (work.splits == 1) return;
  __syncthreads();
  unsigned* counter =
      launch.counters + (blockIdx.x - work.split * launch.params.kv_heads);
  if (__syncthreads_or(threadIdx.x == 0 && ArriveLast(counter, work.splits)) !=
      0)
    MergeSplits(launch, work, shared);
}

}  // namespace graft::cuda
