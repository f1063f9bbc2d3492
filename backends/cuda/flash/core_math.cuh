// The two products of attention in f32 on ordinary cores: any type, any GPU.
#pragma once

#include "graft/backends/cuda/flash/loader.cuh"
#include "graft/backends/cuda/tile/fragment.cuh"

namespace graft::cuda {

template <class T>
struct alignas(4 * sizeof(T)) Four {
  T at[4];
};

template <class T, class Rows>
float4 LoadFour(const char* tile, int row, int channel) {
  const Four<T> x = *reinterpret_cast<const Four<T>*>(
      tile + Rows::Offset(row, channel * sizeof(T)));
  return {ToFloat(x.at[0]), ToFloat(x.at[1]), ToFloat(x.at[2]),
          ToFloat(x.at[3])};
}

template <class Config>
class CoreMath {
 public:
  // `queries` is the warp's first row.
  explicit CoreMath(const char* queries) : queries_(queries) {}

  static int Channel(int group, int column) {
    return 16 * (group / 2) + 4 * QuadLane() + 2 * (group % 2) + column;
  }

  // Over this warp's part of the channels. Latent keys start with `values`.
  void Score(const char* keys, Scores<Config>& scores,
             const char* values = nullptr) const {
    constexpr int kLatent = kLatentChannels<Config>;
    ScoreChannels<ValueRows<Config>, 0, kLatent>(values, scores);
    ScoreChannels<KeyRows<Config>, kLatent, Config::kPaddedHeadDim - kLatent>(
        keys, scores);
  }

  static void Accumulate(const Scores<Config>& weights, const char* values,
                         Outputs<Config>& outputs) {
#pragma unroll 1
    for (int holder = 0; holder < 4; ++holder) {
#pragma unroll
      for (int slot = 0; slot < 2 * Scores<Config>::kGroups; ++slot) {
        float w[kHalves];
#pragma unroll
        for (int half = 0; half < kHalves; ++half) {
          w[half] = __shfl_sync(
              kAllLanes, weights.at[slot / 2][2 * half + slot % 2], holder, 4);
        }
        AddRow(w, values, slot / 2 * 8 + 2 * holder + slot % 2, outputs);
      }
    }
  }

 private:
  using Cache = typename Config::Cache;
  static constexpr int kHalves = Scores<Config>::kHalves;

  // Of the queries' channels from `kFirst` on.
  template <class Rows, int kFirst, int kCount>
  void ScoreChannels(const char* keys, Scores<Config>& scores) const {
    constexpr int kOwn = kCount / ChannelWarps<Config>();
#pragma unroll 4
    for (int i = 0; i < kOwn; i += 4) {
      const int channel = ChannelPart<Config>() * kOwn + i;
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        const float4 q = LoadFour<typename Config::Operand, QueryRows<Config>>(
            queries_, RowInWarp(half), kFirst + channel);
        scores.ForRow(half, [&](float& score, int group, int column) {
          const float4 k =
              LoadFour<Cache, Rows>(keys, KeyInTile(group, column), channel);
          score = fmaf(q.w, k.w,
                       fmaf(q.z, k.z, fmaf(q.y, k.y, fmaf(q.x, k.x, score))));
        });
      }
    }
  }

  static void AddRow(const float (&w)[kHalves], const char* values, int key,
                     Outputs<Config>& outputs) {
#pragma unroll
    for (int group = 0; group < Outputs<Config>::kGroups; group += 2) {
      const float4 v = LoadFour<Cache, ValueRows<Config>>(
          values, key,
          ChannelPart<Config>() * kWarpChannels<Config> + Channel(group, 0));
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        outputs.at[group][2 * half] += w[half] * v.x;
        outputs.at[group][2 * half + 1] += w[half] * v.y;
        outputs.at[group + 1][2 * half] += w[half] * v.z;
        outputs.at[group + 1][2 * half + 1] += w[half] * v.w;
      }
    }
  }

  const char* queries_;
};

}  // namespace graft::cuda
