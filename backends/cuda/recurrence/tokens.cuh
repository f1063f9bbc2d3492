// A recurrence, one token after another, with the state in registers. Columns
// of the state are independent, so a block takes a share of a head's channels.
#pragma once

#include "graft/backends/cuda/codegen/generated.cuh"
#include "graft/backends/cuda/recurrence/launch.h"

namespace graft::cuda {

// Which head and channels a block has.
template <class Config>
struct StateShare {
  static constexpr int kShares =
      (Config::kValueDim + Config::kChannels - 1) / Config::kChannels;

  explicit StateShare(const attention::RecurrentParams& p)
      : batch(blockIdx.x / kShares / p.heads),
        head(blockIdx.x / kShares % p.heads),
        first(blockIdx.x % kShares * Config::kChannels) {}

  int batch;
  int head;
  int first;
};

template <class Config>
struct alignas(16) StagedToken {
  float decay[Config::kFeatures];  // Factors; one alone unless by channel.
  float key[Config::kFeatures];
  float query[Config::kFeatures];
  float value[Config::kChannels];
  float beta;
};

// A thread has four neighbouring channels, and tiles of four neighbouring rows.
// So it moves 16 bytes at a time whichever way round the state lies.
template <class Config>
class StateTiles {
 public:
  static constexpr int kRowLanes = Config::kRowLanes;
  static constexpr int kTiles = Config::kFeatures / 4 / kRowLanes;

  StateTiles(const attention::Strided& state, const StateShare<Config>& share)
      : state_(state), channel_(share.first + Column()) {
    first_ = static_cast<float*>(state.data) +
             TokenOffset(state, share.batch, share.head, Row(0)) +
             channel_ * state.channel;
  }

  static int Column() { return threadIdx.x / kRowLanes * 4; }
  static bool leads() { return threadIdx.x % kRowLanes == 0; }

  void Prefetch() {
    ForRuns([](float* at, auto...) { cuda::Prefetch(at); },
            [](float*, float&) {});
  }
  void Load() {
    ForRuns(
        [](float* at, float& a, float& b, float& c, float& d) {
          const float4 run = __ldcg(reinterpret_cast<const float4*>(at));
          a = run.x, b = run.y, c = run.z, d = run.w;
        },
        [](float* at, float& x) { x = *at; });
  }
  void Store() {
    ForRuns(
        [](float* at, float a, float b, float c, float d) {
          __stcg(reinterpret_cast<float4*>(at), float4{a, b, c, d});
        },
        [](float* at, float x) { *at = x; });
  }

  // Every thread gets the output of its channels, before the scale.
  void Advance(const StagedToken<Config>& token, float (&output)[4]) {
    float written[4] = {};
    ForRows([&](float (&row)[4], int d) {
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        if (Config::kDecays) row[c] *= token.decay[Config::kByChannel ? d : 0];
        if (Config::kErases) written[c] += token.key[d] * row[c];
      }
    });
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      const float value = token.value[Column() + c];
      written[c] = Config::kErases
                       ? token.beta * (value - SumOverRows(written[c]))
                       : value;
      output[c] = 0;
    }
    ForRows([&](float (&row)[4], int d) {
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        row[c] += token.key[d] * written[c];
        output[c] += token.query[d] * row[c];
      }
    });
#pragma unroll
    for (int c = 0; c < 4; ++c) output[c] = SumOverRows(output[c]);
  }

 private:
  static int Row(int tile) {
    return 4 * (threadIdx.x % kRowLanes + kRowLanes * tile);
  }

  static float SumOverRows(float x) {
#pragma unroll
    for (int distance = 1; distance < kRowLanes; distance *= 2)
      x += __shfl_xor_sync(kAllLanes, x, distance);
    return x;
  }

  // Rows of padding are left out, so that they never hold 0 times infinity.
  template <class Visit>
  void ForRows(Visit visit) {
#pragma unroll
    for (int i = 0; i < 4 * kTiles; ++i) {
      const int d = Row(i / 4) + i % 4;
      if (Config::kHeadDim == Config::kFeatures || d < Config::kHeadDim)
        visit(at_[i], d);
    }
  }

  // Calls `run` on four elements that lie together, or else `single` on each.
  template <class Run, class Single>
  void ForRuns(Run run, Single single) {
    if (!Config::kCarried) return;
    const auto within = [&](int i, int c) {
      return (Config::kHeadDim == Config::kFeatures ||
              Row(i / 4) + i % 4 < Config::kHeadDim) &&
             (Config::kValueDim % Config::kChannels == 0 ||
              channel_ + c < Config::kValueDim);
    };
#pragma unroll
    for (int i = 0; i < 4 * kTiles; ++i) {
      const int tile = i / 4 * 4;
      const int row = tile * kRowLanes + i % 4;
      if constexpr (Config::kRunsAlongRows) {
        if (within(i, 0))
          run(first_ + row * state_.token, at_[i][0], at_[i][1], at_[i][2],
              at_[i][3]);
      } else if constexpr (Config::kRunsAlongColumns) {
        const int c = i % 4;
        if (within(tile, c))
          run(first_ + tile * kRowLanes + c * state_.channel, at_[tile][c],
              at_[tile + 1][c], at_[tile + 2][c], at_[tile + 3][c]);
      } else {
#pragma unroll
        for (int c = 0; c < 4; ++c) {
          if (within(i, c))
            single(first_ + row * state_.token + c * state_.channel, at_[i][c]);
        }
      }
    }
  }

  const attention::Strided& state_;
  int channel_;
  float* first_;
  float at_[4 * kTiles][4] = {};
};

template <class Config>
void StageTokens(const attention::RecurrentParams& p,
                 const StateShare<Config>& share, int first, int count,
                 StagedToken<Config>* staged) {
  constexpr int kWidth = Config::kHeadDim > Config::kChannels
                             ? Config::kHeadDim
                             : Config::kChannels;
  const auto read = [&](const attention::Strided& x, int heads, int token,
                        int channel) {
    return Widen(static_cast<const typename Config::Element*>(
        x.data)[TokenOffset(x, share.batch, p.Serving(share.head, heads),
                            token) +
                channel * x.channel]);
  };
#pragma unroll 4
  for (int i = threadIdx.x; i < count * kWidth; i += Config::kThreads) {
    StagedToken<Config>& to = staged[i / kWidth];
    const int token = first + i / kWidth;
    // Threads past the end repeat the last, so that no load waits for a branch.
    const int d = min(i % kWidth, Config::kHeadDim - 1);
    const int c = min(i % kWidth, Config::kChannels - 1);
    const float key = read(p.key, p.key_heads, token, d);
    const float query = read(p.query, p.query_heads, token, d);
    const float value = read(p.value, p.heads, token,
                             min(share.first + c, Config::kValueDim - 1));
    const float decay = Config::kDecays
                            ? p.decay.As(Config::kDecayFormat, share.batch,
                                         share.head, token, d)
                            : 0;
    const float beta =
        Config::kErases
            ? p.beta.As(Config::kBetaFormat, share.batch, share.head, token)
            : 0;
    if (i % kWidth == 0) to.beta = beta;
    if (i % kWidth == c) to.value[c] = value;
    if (i % kWidth == d) {
      to.key[d] = key;
      to.query[d] = query;
      if (Config::kDecays) to.decay[d] = expf(decay);
    }
  }
}

template <class Config>
void RecurByTokens(const TokenLaunch& launch) {
  using Element = typename Config::Element;
  using Tiles = StateTiles<Config>;
  __shared__ StagedToken<Config> staged[Config::kStaged];
  const attention::RecurrentParams& p = launch.params;
  const StateShare<Config> share(p);
  Tiles state(p.state, share);
  LetNextKernelStart();
  if (Config::kPrefetches) state.Prefetch();
  AwaitPreviousKernelAlone();
  state.Load();
  const int channel = share.first + Tiles::Column();
  for (int first = 0, count = 0; first < p.tokens; first += count) {
    count = min(Config::kStaged, p.tokens - first);
    if (first > 0) __syncthreads();
    StageTokens(p, share, first, count, staged);
    __syncthreads();
    for (int i = 0; i < count; ++i) {
      float output[4];
      state.Advance(staged[i], output);
      Element* row = static_cast<Element*>(p.output.data) +
                     TokenOffset(p.output, share.batch, share.head, first + i);
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        if (Tiles::leads() && channel + c < Config::kValueDim)
          row[(channel + c) * p.output.channel] =
              Narrow<Element>(output[c] * p.scale);
      }
    }
  }
  state.Store();
}

}  // namespace graft::cuda
