// What one block of a linear attention kernel does.
#pragma once

#include "graft/backends/cuda/linear/launch.h"
#include "graft/backends/cuda/tile/ptx.cuh"

namespace graft::cuda {

using attention::LinearParams;

// elu(x) + 1, which does not cancel for negative x.
inline float FeatureMap(float x) { return x > 0 ? x + 1 : FastExp(x); }

// What a query's sums are multiplied by. A total that underflows counts as
// zero.
inline float InverseOf(float total) {
  return total < 0x1p-126F ? 0 : __fdividef(1, total);
}

// One head's running sums in global memory; absent if `normaliser` is null.
struct StoredSums {
  float* state = nullptr;
  float* normaliser = nullptr;
  Int64 feature_step = 0;
  Int64 channel_step = 0;
  Int64 normaliser_step = 0;

  bool present() const { return normaliser != nullptr; }
  float& State(int feature, int channel) const {
    return state[feature * feature_step + channel * channel_step];
  }
  float& Normaliser(int feature) const {
    return normaliser[feature * normaliser_step];
  }
};

// One KV head of one batch entry.
struct Unit {
  Unit(const LinearParams& p, unsigned number)
      : number(number),
        batch(number / p.kv_heads),
        kv_head(number % p.kv_heads) {}

  template <class T>
  T* Row(const attention::Strided& tensor, int head, int token) const {
    return static_cast<T*>(tensor.data) + batch * tensor.batch +
           head * tensor.head + token * tensor.token;
  }
  int Head(const LinearParams& p, int member) const {
    return kv_head * p.head_step + member * p.group_step;
  }

  StoredSums Given(const LinearParams& p) const {
    if (p.normaliser.data == nullptr) return {};
    return {Row<float>(p.state, kv_head, 0),
            Row<float>(p.normaliser, kv_head, 0), p.state.token,
            p.state.channel, p.normaliser.token};
  }
  StoredSums Segment(const LinearLaunch& launch, int segment) const {
    float* first =
        launch.sums + (Int64{number} * (launch.summed + 1) + segment) *
                          launch.params.head_dim * launch.pitch;
    return {first, first + launch.params.value_dim, launch.pitch, 1,
            launch.pitch};
  }

  unsigned number;
  int batch;
  int kv_head;
};

// Starts from `from`, adds some keys, answers some queries (adding the key at
// each one's position, if causal), and ends in `to`.
struct Job {
  explicit Job(const LinearLaunch& launch)
      : unit(launch.params,
             blockIdx.x / launch.channel_blocks / launch.segments),
        channel_block(blockIdx.x % launch.channel_blocks) {
    const LinearParams& p = launch.params;
    const int segment = blockIdx.x / launch.channel_blocks % launch.segments;
    if (launch.pass == LinearPass::kWhole) {
      keys = launch.lead;
      queries = p.queries;
      from = to = unit.Given(p);
    } else if (launch.pass == LinearPass::kAnswer) {
      first_query = launch.opening + segment * launch.query_length;
      queries = min(launch.query_length, p.queries - first_query);
      from =
          unit.Segment(launch, launch.lead_segments + (p.causal ? segment : 0));
    } else if (segment == 0 && launch.opening > 0) {
      queries = launch.opening;
      to = unit.Segment(launch, 0);
    } else {
      const int own = segment - launch.lead_segments;
      const int query = launch.opening + own * launch.query_length;
      const int first =
          own < 0 ? segment * launch.lead_length : p.keys - p.queries + query;
      const int count = own < 0 ? min(launch.lead_length, launch.lead - first)
                                : min(launch.query_length, p.queries - query);
      first_key = max(first, 0);
      keys = max(first + count - first_key, 0);
      to = unit.Segment(launch, segment);
    }
  }

  // Calls `visit(first channel, whether those are the last)` for the block's
  // shares of the values' channels. A block that updates a state in place takes
  // them all, because each needs the normaliser as it was.
  template <class Config, class Visit>
  void ForEachShare(const LinearLaunch& launch, Visit visit) const {
    constexpr int kShares =
        (Config::kValueDim + Config::kChannels - 1) / Config::kChannels;
    if constexpr (kShares == 1) {
      visit(0, true);
    } else {
#pragma unroll 1
      for (int share = channel_block; share < kShares;
           share += launch.channel_blocks)
        visit(share * Config::kChannels, share + 1 == kShares);
    }
  }

  Unit unit;
  int channel_block;
  int first_key = 0;
  int keys = 0;
  int first_query = 0;
  int queries = 0;
  StoredSums from;
  StoredSums to;
};

// The launch between the other two, with a thread for each four elements of a
// state. It also reads and updates the caller's state.
inline void ScanSums(const LinearLaunch& launch) {
  constexpr int kBatch = 8;
  const LinearParams& p = launch.params;
  const unsigned fours = p.head_dim * launch.pitch / 4;
  const unsigned blocks = (fours + kScanThreads - 1) / kScanThreads;
  const Unit unit(p, blockIdx.x / blocks);
  const unsigned four = blockIdx.x % blocks * kScanThreads + threadIdx.x;
  const int feature = 4 * four / launch.pitch;
  const int first_channel = 4 * four % launch.pitch;
  AwaitPreviousKernel();
  if (feature >= p.head_dim || first_channel > p.value_dim) return;
  float4 sum = {};
  const auto for_each_given = [&](auto move) {
    const StoredSums given = unit.Given(p);
    const auto at = [&](float& own, int channel) {
      if (channel < p.value_dim) move(own, given.State(feature, channel));
      if (channel == p.value_dim) move(own, given.Normaliser(feature));
    };
    if (!given.present()) return;
    at(sum.x, first_channel);
    at(sum.y, first_channel + 1);
    at(sum.z, first_channel + 2);
    at(sum.w, first_channel + 3);
  };
  for_each_given([](float& own, const float& given) { own = given; });
  float4* sums =
      reinterpret_cast<float4*>(unit.Segment(launch, 0).state) + four;
#pragma unroll 1
  for (int left = launch.summed; left > 0; left -= kBatch) {
    float4 batch[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (i < left) batch[i] = sums[i * fours];
    }
#pragma unroll
    for (int i = 0; i < kBatch && i < left; ++i, sums += fours) {
      *sums = sum;
      sum = {sum.x + batch[i].x, sum.y + batch[i].y, sum.z + batch[i].z,
             sum.w + batch[i].w};
    }
  }
  *sums = sum;
  for_each_given([](float own, float& given) { given = own; });
}

}  // namespace graft::cuda
