// One token of a recurrence that works out its own operands, and what follows
// its output. Config has generated functions, each for a team and one head:
// Query, Key, Value, Decay and Beta(p, batch, head, store) call
// store(channel, value) along a row, and Finish(p, batch, head, output) writes
// the result.
// PrefetchInputs(p, i) asks for line i of each small input.
#pragma once

#include "graft/backends/cuda/recurrence/tokens.cuh"

namespace graft::cuda {

template <class Config>
void WorkOutOperand(const TokenLaunch& launch, const StateShare<Config>& share,
                    int part, StagedToken<Config>& token) {
  const attention::RecurrentParams& p = launch.params;
  const InstructionParams& in = launch.instruction;
  if (part == 0) {
    Config::Query(in, share.batch, p.Serving(share.head, p.query_heads),
                  [&](int d, float x) { token.query[d] = x; });
  } else if (part == 1) {
    Config::Key(in, share.batch, p.Serving(share.head, p.key_heads),
                [&](int d, float x) { token.key[d] = x; });
  } else if (part == 2) {
    Config::Value(in, share.batch, share.head,
                  [&](int c, float x) { token.value[c] = x; });
  } else {
    if constexpr (Config::kDecays) {
      Config::Decay(in, share.batch, share.head,
                    [&](int d, float x) { token.decay[d] = expf(x); });
    }
    if constexpr (Config::kErases) {
      Config::Beta(in, share.batch, share.head,
                   [&](int, float x) { token.beta = x; });
    }
  }
}

template <class Config>
void RecurFused(const TokenLaunch& launch) {
  using Tiles = StateTiles<Config>;
  constexpr int kParts = 4;
  __shared__ StagedToken<Config> token;
  __shared__ float outputs[Config::kChannels];
  const attention::RecurrentParams& p = launch.params;
  const StateShare<Config> share(p);
  Tiles state(p.state, share);
  LetNextKernelStart();
  if (Config::kPrefetches) state.Prefetch();
  Config::PrefetchInputs(launch.instruction,
                         blockIdx.x * Config::kThreads + threadIdx.x);
  AwaitPreviousKernelAlone();
  state.Load();
#pragma unroll 1
  for (int part = threadIdx.x / kTokenTeamThreads; part < kParts;
       part += Config::kThreads / kTokenTeamThreads)
    WorkOutOperand(launch, share, part, token);
  __syncthreads();
  float output[4];
  state.Advance(token, output);
#pragma unroll
  for (int c = 0; c < 4; ++c) {
    if (Tiles::leads()) outputs[Tiles::Column() + c] = output[c] * p.scale;
  }
  __syncthreads();
  if (threadIdx.x < kTokenTeamThreads)
    Config::Finish(launch.instruction, share.batch, share.head, outputs);
  state.Store();
}

}  // namespace graft::cuda
