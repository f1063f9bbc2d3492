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
  if constexpr (Config::kSinks) {
    const float sink =
        p.sinks.data != nullptr ? p.sinks.At(work.Head(p, row)) : 0;
    const float greatest = fmaxf(state.greatest, sink);
    gain = FastExp(state.greatest - ShiftFor(greatest));
    state.total = state.total * gain + FastExp(sink - ShiftFor(greatest));
    state.greatest = greatest;
  }
  if (Config::kLogSumExp && channel == 0) {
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
  gain = __fdividef(gain, state.total);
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
  if constexpr (Config::kVectorOutput) {
    using Chunk = decltype(ZeroChunk<sizeof(result)>());
    __stwb(reinterpret_cast<Chunk*>(to), __builtin_bit_cast(Chunk, result));
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (channel + i < Config::kValueDim)
        to[i * p.output.channel] = result.at[i];
    }
  }
}

// Calls `visit(row, channel)` for every four channels of the block's rows.
template <class Config, class Visit>
void ForEachSlice(const Work<Config>& work, Visit visit) {
  constexpr unsigned kSlices = (Config::kValueDim + 3) / 4;
#pragma unroll 1
  for (unsigned i = threadIdx.x; i < work.rows * kSlices; i += Config::kThreads)
    visit(i / kSlices, i % kSlices * 4);
}

// `states` holds the teams' states, as [teams, block rows].
template <class Config>
StateSlice MergeTeams(const float* states, int row, int channel) {
  return MergeStates<Config::kTeams>(Config::kTeams, [&](int team) {
    const float* state =
        states + (team * Config::kBlockRows + row) * kStateFloats<Config>;
    return StoredSlice{
        *reinterpret_cast<const float4*>(state + channel),
        *reinterpret_cast<const float2*>(state + Config::kPaddedValueDim)};
  });
}

// A small batch for few splits: the merge is on the critical path of the call.
template <class Config>
StateSlice MergeSplits(const float* row, unsigned stride, int splits,
                       int channel) {
  const auto read = [&](unsigned split) {
    const float* state = row + UInt64{split} * stride;
    return StoredSlice{__ldcg(reinterpret_cast<const float4*>(state + channel)),
                       __ldcg(reinterpret_cast<const float2*>(
                           state + Config::kPaddedValueDim))};
  };
  if (splits <= kMergeBatch / 4)
    return MergeStates<kMergeBatch / 4>(splits, read);
  return splits <= kMergeBatch / 2 ? MergeStates<kMergeBatch / 2>(splits, read)
                                   : MergeStates<kMergeBatch>(splits, read);
}

// With several splits each block leaves its part in global memory, and the last
// to arrive merges them in a fixed order: the bits do not depend on which block
// that is.
template <class Config>
void Finish(const FlashLaunch& launch, const Work<Config>& work,
            const float* states) {
  constexpr int kState = kStateFloats<Config>;
  const Params& p = launch.params;
  if (work.splits == 1) {
    ForEachSlice(work, [&](int row, int channel) {
      WriteOutput(p, work, row, channel,
                  MergeTeams<Config>(states, row, channel));
    });
    return;
  }
  const unsigned leader = blockIdx.x - work.split * p.kv_heads;
  float* partials =
      launch.partials + Int64{leader} * launch.partial_rows * kState;
  const unsigned stride = p.kv_heads * launch.partial_rows * kState;
  ForEachSlice(work, [&](int row, int channel) {
    const StateSlice state = MergeTeams<Config>(states, row, channel);
    float* partial = partials + Int64{work.split} * stride + row * kState;
    __stcg(reinterpret_cast<float4*>(partial + channel),
           {state.sums[0], state.sums[1], state.sums[2], state.sums[3]});
    if (channel == 0)
      __stcg(reinterpret_cast<float2*>(partial + Config::kPaddedValueDim),
             {state.greatest, state.total});
  });
  __syncthreads();
  if (__syncthreads_or(threadIdx.x == 0 &&
                       ArriveLast(launch.counters + leader, work.splits)) == 0)
    return;
  ForEachSlice(work, [&](int row, int channel) {
    WriteOutput(p, work, row, channel,
                MergeSplits<Config>(partials + row * kState, stride,
                                    work.splits, channel));
  });
}

}  // namespace graft::cuda
