// From the softmax states of a block's teams to the output.
#pragma once

#include "graft/backends/cuda/flash/core_math.cuh"
#include "graft/backends/cuda/flash/softmax.cuh"
#include "graft/backends/cuda/tile/counter.cuh"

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

// The splits leave the sink out, so that it counts once. Returns the factor
// that the sums are owed.
template <class Config>
float AddSink(const Params& p, const Work<Config>& work, int row,
              StateSlice& state) {
  if (!Config::kSinks) return 1;
  const float sink =
      p.sinks.data != nullptr ? p.sinks.At(work.Head(p, row)) : 0;
  const float greatest = fmaxf(state.greatest, sink);
  const float gain = FastExp(state.greatest - ShiftFor(greatest));
  state.total = state.total * gain + FastExp(sink - ShiftFor(greatest));
  state.greatest = greatest;
  return gain;
}

template <class Config>
void WriteLogSumExp(const Params& p, const Work<Config>& work, int row,
                    const StateSlice& state) {
  if (!Config::kLogSumExp) return;
  StoreLogSumExp(p.log_sum_exp, work.Offset(p, p.log_sum_exp, row),
                 ShiftFor(state.greatest), logf(state.total));
}

// Whether the row is zero in place of what its sums give.
inline bool GivesZero(const Params& p, const StateSlice& state) {
  return state.total == 0 ? p.empty_row != attention::kEmptyIsNan || p.keys == 0
                          : state.total != state.total &&
                                p.empty_row == attention::kNanIsZero;
}

// Normalises and writes four channels.
template <class Config>
void WriteOutput(const Params& p, const Work<Config>& work, int row,
                 int channel, StateSlice state) {
  using Element = typename Config::Element;
  float gain = AddSink(p, work, row, state);
  if (channel == 0) WriteLogSumExp(p, work, row, state);
  if (Config::kMeanOfEmptyRows && state.total == 0) {
    AverageValues(p, work, channel, state);
    gain = 1;
  }
  const bool zero = GivesZero(p, state);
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
  if constexpr (Config::kOutputCopyBytes >= sizeof(result)) {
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

// Of a state that another block wrote.
template <class Config>
StoredSlice ReadSlice(const float* state, int channel) {
  return {
      __ldcg(reinterpret_cast<const float4*>(state + channel)),
      __ldcg(reinterpret_cast<const float2*>(state + Config::kPaddedValueDim))};
}

// A small batch for few splits: the merge is on the critical path of the call.
template <class Config>
StateSlice MergeSplits(const float* row, unsigned stride, int splits,
                       int channel) {
  const auto read = [&](unsigned split) {
    return ReadSlice<Config>(row + UInt64{split} * stride, channel);
  };
  // A prompt has few splits and no registers to spare.
  if (Config::kPrompt || splits <= kMergeBatch / 4)
    return MergeStates<kMergeBatch / 4>(splits, read);
  return splits <= kMergeBatch / 2 ? MergeStates<kMergeBatch / 2>(splits, read)
                                   : MergeStates<kMergeBatch>(splits, read);
}

// Where the splits of one row tile leave their states in global memory.
template <class Config>
struct Partials {
  Partials(const FlashLaunch& launch, const Work<Config>& work)
      : leader(work.block - work.split * launch.params.kv_heads),
        stride(launch.params.kv_heads * launch.partial_rows *
               kStateFloats<Config>),
        states(launch.partials +
               Int64{leader} * launch.partial_rows * kStateFloats<Config>) {}

  float* Row(int split, int row) const {
    return states + Int64{split} * stride + row * kStateFloats<Config>;
  }

  unsigned leader;  // The block of the first split.
  unsigned stride;
  float* states;
};

// Whether this thread opens the count of finished splits as the block starts.
// The prologue opens those of a packed call. Prompts have no registers to spare
// for it, and open them as a block arrives.
template <class Config>
bool OpensCounter(const FlashLaunch& launch, const Work<Config>& work) {
  return !Config::kPacked && !Config::kPrompt && threadIdx.x == 0 &&
         work.splits > 1 && !launch.merges_apart;
}

template <class Config>
Counter Arrivals(const FlashLaunch& launch, const Work<Config>& work) {
  return Counter(launch.counters + Partials<Config>(launch, work).leader,
                 work.splits);
}

// The last block to arrive merges all parts in a fixed order: the bits do not
// depend on which block that is.
template <class Config>
void MergeIfLast(const FlashLaunch& launch, const Work<Config>& work,
                 const Partials<Config>& partials) {
  if (launch.merges_apart) return;
  // Barrier 0 is that of the whole block, which on Hopper has more threads.
  constexpr int kBarrier = Config::kHopper ? 15 : 0;
  if (Config::kPrompt && !Config::kPacked && threadIdx.x == 0)
    Arrivals(launch, work).Open();
  SyncThreadsOf<Config::kThreads>(kBarrier);
  if (!AnyThreadOf<Config::kThreads>(
          kBarrier, threadIdx.x == 0 && Arrivals(launch, work).ArriveLast()))
    return;
  ForEachSlice(work, [&](int row, int channel) {
    WriteOutput(launch.params, work, row, channel,
                MergeSplits<Config>(partials.Row(0, row), partials.stride,
                                    work.splits, channel));
  });
}

template <class Config>
void Finish(const FlashLaunch& launch, const Work<Config>& work,
            const float* states) {
  if (work.splits == 1) {
    ForEachSlice(work, [&](int row, int channel) {
      WriteOutput(launch.params, work, row, channel,
                  MergeTeams<Config>(states, row, channel));
    });
    return;
  }
  const Partials<Config> partials(launch, work);
  ForEachSlice(work, [&](int row, int channel) {
    const StateSlice state = MergeTeams<Config>(states, row, channel);
    float* partial = partials.Row(work.split, row);
    __stcg(reinterpret_cast<float4*>(partial + channel),
           {state.sums[0], state.sums[1], state.sums[2], state.sums[3]});
    if (channel == 0)
      __stcg(reinterpret_cast<float2*>(partial + Config::kPaddedValueDim),
             {state.greatest, state.total});
  });
  MergeIfLast(launch, work, partials);
}

}  // namespace graft::cuda
