// The two products of attention on tensor cores (sm_80 and later).
#pragma once

#include "graft/backends/cuda/flash/loader.cuh"
#include "graft/backends/cuda/tile/fragment.cuh"

namespace graft::cuda {

#if __CUDA_ARCH__ >= 800

// An 8-bit cache is read with the same instructions as a 16-bit one, which
// gives each lane four neighbouring channels instead of two. The order of
// channels is free as long as queries and outputs follow it.
//
// The queries stay in registers if they and the outputs need at most
// `kRegisters`.
template <class Config, int kRegisters = 144>
class TensorMath {
 public:
  // `queries` is the warp's first row.
  explicit TensorMath(const char* queries) : queries_(queries) {
    WithChannelPart<Config>([&]<int kPart>() {
#pragma unroll
      for (int i = 0; kHoldsQueries && i < kSlabs * kOwnSlices; ++i) {
        const int slice = kPart * kOwnSlices + i % kOwnSlices;
        if (slice < kDepthSlices) held_[i] = LoadQueries(i / kOwnSlices, slice);
      }
    });
  }

  static int Channel(int group, int column) {
    return kBytes ? 16 * (group / 2) + 4 * QuadLane() + 2 * column + group % 2
                  : KeyInTile(group, column);
  }

  // Over this warp's part of the channels. Latent keys start with `values`.
  void Score(const char* keys, Scores<Config>& scores,
             const char* values = nullptr) const {
    WithChannelPart<Config>(
        [&]<int kPart>() { ScorePart<kPart>(keys, values, scores); });
  }

  static void Accumulate(const Scores<Config>& weights, const char* values,
                         Outputs<Config>& outputs) {
    WithChannelPart<Config>(
        [&]<int kPart>() { AccumulatePart<kPart>(weights, values, outputs); });
  }

 private:
  using Half = typename Config::Operand;
  using Cache = typename Config::Cache;
  static constexpr bool kBytes = sizeof(Cache) == 1;
  static constexpr int kDepthSlices = Config::kPaddedHeadDim / 16;
  static constexpr int kParts = ChannelWarps<Config>();
  static constexpr int kOwnSlices =
      kParts == 1 ? kDepthSlices : (kDepthSlices + 3) / 4 * 2;

  static constexpr int kSlabs = Scores<Config>::kSlabs;
  static_assert(kSlabs <= (kBytes ? 1 : 2));

  // With wide heads the outputs leave no registers for the queries.
  static constexpr bool kHoldsQueries =
      4 * kSlabs * (kOwnSlices + Outputs<Config>::kGroups) <=
      (kParts == 1 ? kRegisters : 200);

  template <int kPart>
  void ScorePart(const char* keys, const char* values,
                 Scores<Config>& scores) const {
#pragma unroll
    for (int slice = kPart * kOwnSlices;
         slice < (kPart + 1) * kOwnSlices && slice < kDepthSlices;
         slice += kBytes ? 2 : 1) {
      const int own = 16 * slice - kLatentChannels<Config>;
      // With bytes, the second is the next slice; otherwise, the next slab.
      const uint4 q = Queries(0, slice);
      const uint4 second = kBytes       ? Queries(0, slice + 1)
                           : kSlabs > 1 ? Queries(1, slice)
                                        : q;
#pragma unroll
      for (int group = 0; group < Scores<Config>::kGroups; group += 2) {
        const uint4 k = LoadMatrices(
            own < 0 ? ValueRows<Config>::Across(values, 8 * group, 32 * slice)
                    : KeyRows<Config>::Across(keys, 8 * group,
                                              own * sizeof(Cache)));
        if constexpr (kBytes) {
          MultiplyAdd<Half>(scores.at[group], q, Even(k.x), Odd(k.x));
          MultiplyAdd<Half>(scores.at[group + 1], q, Even(k.z), Odd(k.z));
          MultiplyAdd<Half>(scores.at[group], second, Even(k.y), Odd(k.y));
          MultiplyAdd<Half>(scores.at[group + 1], second, Even(k.w), Odd(k.w));
        } else {
          MultiplySlabs(scores, group, q, second, k);
        }
      }
    }
  }

  template <int kPart>
  static void AccumulatePart(const Scores<Config>& weights, const char* values,
                             Outputs<Config>& outputs) {
#pragma unroll
    for (int slice = 0; slice < Config::kTileKeys / 16; ++slice) {
      const uint4 w = weights.template Operand<Half>(0, slice);
      const uint4 second = weights.template Operand<Half>(kSlabs - 1, slice);
#pragma unroll
      for (int group = 0; group < Outputs<Config>::kGroups;
           group += kBytes ? 4 : 2) {
        const uint4 v = LoadMatricesTransposed(ValueRows<Config>::Down(
            values, 16 * slice,
            (kPart * kWarpChannels<Config> + 8 * group) * sizeof(Cache)));
        if constexpr (kBytes) {
          MultiplyAdd<Half>(outputs.at[group], w, Even(v.x), Even(v.y));
          MultiplyAdd<Half>(outputs.at[group + 1], w, Odd(v.x), Odd(v.y));
          MultiplyAdd<Half>(outputs.at[group + 2], w, Even(v.z), Even(v.w));
          MultiplyAdd<Half>(outputs.at[group + 3], w, Odd(v.z), Odd(v.w));
        } else {
          MultiplySlabs(outputs, group, w, second, v);
        }
      }
    }
  }

  // Two groups of columns, for the one slab or both.
  template <class Sums>
  static void MultiplySlabs(Sums& sums, int group, const uint4& first,
                            const uint4& second, const uint4& right) {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      const uint4& left = slab == 0 ? first : second;
      MultiplyAdd<Half>(sums.Tile(slab, group), left, right.x, right.y);
      MultiplyAdd<Half>(sums.Tile(slab, group + 1), left, right.z, right.w);
    }
  }

  static unsigned Even(unsigned word) {
    return WidenAlternateBytes<Cache, 0>(word);
  }
  static unsigned Odd(unsigned word) {
    return WidenAlternateBytes<Cache, 1>(word);
  }

  // This lane's four of sixteen channels, in the order that it gets keys.
  static uint2 LoadQueryPairs(const char* queries, int half, int slice) {
    using Rows = QueryRows<Config>;
    const unsigned own =
        Rows::Offset(RowInWarp(0), QuadLane() * (kBytes ? 8 : 4));
    const auto at = [&](int byte) {
      return queries + Rows::Move(own, 8 * half, 32 * slice + byte);
    };
    if constexpr (kBytes) {
      const uint2 four = *reinterpret_cast<const uint2*>(at(0));
      return {__byte_perm(four.x, four.y, 0x5410),
              __byte_perm(four.x, four.y, 0x7632)};
    } else {
      return {*reinterpret_cast<const unsigned*>(at(0)),
              *reinterpret_cast<const unsigned*>(at(16))};
    }
  }

  uint4 LoadQueries(int slab, int slice) const {
    if (!kBytes && Config::kWarpRows > 8)
      return LoadMatrices(
          QueryRows<Config>::Down(queries_, 16 * slab, 32 * slice));
    const uint2 low = LoadQueryPairs(queries_, 0, slice);
    const uint2 high = Config::kWarpRows > 8
                           ? LoadQueryPairs(queries_, 1, slice)
                           : uint2{0, 0};
    return {low.x, high.x, low.y, high.y};
  }

  uint4 Queries(int slab, int slice) const {
    if constexpr (kHoldsQueries) {
      return held_[slab * kOwnSlices + slice % kOwnSlices];
    } else {
      return LoadQueries(slab, slice);
    }
  }

  const char* queries_;
  uint4 held_[kHoldsQueries ? kSlabs * kOwnSlices : 1];
};

#endif

}  // namespace graft::cuda
