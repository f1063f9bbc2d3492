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

// Brings tokens' operands into shared memory. A place is one channel of each
// operand of a token.
template <class Config>
class TokenStager {
  using Element = typename Config::Element;
  static constexpr int kWidth = Config::kHeadDim > Config::kChannels
                                    ? Config::kHeadDim
                                    : Config::kChannels;
  static constexpr int kRounds =
      (Config::kStaged * kWidth + Config::kThreads - 1) / Config::kThreads;
  // The loads of this many rounds are in flight together.
  static constexpr int kBatch = kRounds < 4 ? kRounds : 4;

 public:
  TokenStager(const attention::RecurrentParams& p,
              const StateShare<Config>& share)
      : p_(p),
        share_(share),
        query_head_(p.Serving(share.head, p.query_heads)),
        key_head_(p.Serving(share.head, p.key_heads)) {}

  void PrefetchFirst() const {
#pragma unroll
    for (int start = 0; start < kWidth; start += Config::kThreads) {
      const int x = min(start + threadIdx.x, kWidth - 1);
      Prefetch(Key(0, x));
      Prefetch(Query(0, x));
      Prefetch(Value(0, x));
      if (Config::kDecays) Prefetch(Of(p_.decay, Config::kDecayFormat, x));
      if (Config::kErases) Prefetch(Of(p_.beta, Config::kBetaFormat, 0));
    }
  }

  void Stage(int first, int count, StagedToken<Config>* staged) const {
    const int end = count * kWidth;
#pragma unroll 1
    for (int start = 0; start < end; start += kBatch * Config::kThreads) {
      Place places[kBatch];
      // Rounds past the end repeat the last, so that no load waits for a
      // branch.
#pragma unroll
      for (int round = 0; round < kBatch; ++round) {
        const unsigned i = min(Index(start, round), end - 1);
        places[round] = Load(first + i / kWidth, i % kWidth);
      }
#pragma unroll
      for (int round = 0; round < kBatch; ++round) {
        const unsigned i = Index(start, round);
        if (i < end) Store(places[round], i % kWidth, staged[i / kWidth]);
      }
    }
  }

 private:
  struct Place {
    Element key;
    Element query;
    Element value;
    float decay;
    float beta;
  };

  static int Index(int start, int round) {
    return start + round * Config::kThreads + threadIdx.x % Config::kThreads;
  }
  static int Feature(int x) { return min(x, Config::kHeadDim - 1); }

  const Element* At(const attention::Strided& tensor, int head, int token,
                    int channel) const {
    return static_cast<const Element*>(tensor.data) +
           TokenOffset(tensor, share_.batch, head, token) +
           channel * tensor.channel;
  }
  const Element* Key(int token, int x) const {
    return At(p_.key, key_head_, token, Feature(x));
  }
  const Element* Query(int token, int x) const {
    return At(p_.query, query_head_, token, Feature(x));
  }
  const Element* Value(int token, int x) const {
    return At(p_.value, share_.head, token,
              min(share_.first + min(x, Config::kChannels - 1),
                  Config::kValueDim - 1));
  }
  // Of the first token.
  const char* Of(const attention::Gate& gate, int format, int x) const {
    return static_cast<const char*>(gate.at.data) +
           (TokenOffset(gate.at, share_.batch, share_.head, 0) +
            Feature(x) * gate.at.channel) *
               (format == attention::Table::kF32 ? 4 : 2);
  }

  Place Load(int token, int x) const {
    Place place{*Key(token, x), *Query(token, x), *Value(token, x)};
    if (Config::kDecays)
      place.decay = p_.decay.As(Config::kDecayFormat, share_.batch, share_.head,
                                token, Feature(x));
    if (Config::kErases)
      place.beta =
          p_.beta.As(Config::kBetaFormat, share_.batch, share_.head, token);
    return place;
  }

  static void Store(const Place& place, int x, StagedToken<Config>& to) {
    if (x == 0) to.beta = place.beta;
    if (x < Config::kChannels) to.value[x] = Widen(place.value);
    if (x < Config::kHeadDim) {
      to.key[x] = Widen(place.key);
      to.query[x] = Widen(place.query);
      if (Config::kDecays) to.decay[x] = expf(place.decay);
    }
  }

  const attention::RecurrentParams& p_;
  const StateShare<Config>& share_;
  int query_head_;
  int key_head_;
};

template <class Config>
void RecurByTokens(const TokenLaunch& launch) {
  using Element = typename Config::Element;
  using Tiles = StateTiles<Config>;
  __shared__ StagedToken<Config> staged[Config::kStaged];
  const attention::RecurrentParams& p = launch.params;
  const StateShare<Config> share(p);
  Tiles state(p.state, share);
  const auto start = [&] {
    // Blocks this small would otherwise let many later launches wait beside
    // them, which doubles the time of one token on an H100.
    AwaitPreviousKernelAlone();
    if (Config::kPrefetches) LetNextKernelStart();
    state.Load();
  };
  // The stager's divisions hide behind the wait, or else behind the loads.
  if (!Config::kPrefetches) {
    LetNextKernelStart();
    start();
  }
  const TokenStager<Config> stager(p, share);
  if (Config::kPrefetches) {
    stager.PrefetchFirst();
    state.Prefetch();
    start();
  }
  const int channel = share.first + Tiles::Column();
  const int tokens = Config::kStaged == 1 ? 1 : p.tokens;
  for (int first = 0, count = 0; first < tokens; first += count) {
    count = min(Config::kStaged, tokens - first);
    if (first > 0) __syncthreads();
    stager.Stage(first, count, staged);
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
