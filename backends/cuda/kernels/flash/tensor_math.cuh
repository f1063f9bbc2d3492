// The two products of attention on tensor cores (sm_80 and later).
#pragma once

#include "graft/backends/cuda/kernels/flash/fragment.cuh"
#include "graft/backends/cuda/kernels/flash/loader.cuh"

namespace graft::cuda {

#if __CUDA_ARCH__ >= 800

// An 8-bit cache is read with the same instructions as a 16-bit one, which
// gives each lane four neighbouring channels instead of two. The order of
// channels is free as long as queries and outputs follow it.
template <class Config>
class TensorMath {
 public:
  // `queries` is the warp's first row.
  explicit TensorMath(const char* queries) : queries_(queries) {
    if constexpr (kHoldsQueries) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step) held_[step] = LoadQueries(step);
    }
  }

  static int Channel(int group, int column) {
    return kBytes ? 16 * (group / 2) + 4 * QuadLane() + 2 * column + group % 2
                  : KeyInTile(group, column);
  }

  void Score(const char* keys, Scores<Config>& scores) const {
    using Rows = KeyRows<Config>;
    const int lane = threadIdx.x % 32;
    const unsigned own =
        Rows::Offset(lane % 8 + lane / 16 * 8, lane / 8 % 2 * 16);
#pragma unroll
    for (int step = 0; step < kSteps; step += kBytes ? 2 : 1) {
      const uint4 q = Queries(step);
      const uint4 next = kBytes ? Queries(step + 1) : q;
#pragma unroll
      for (int group = 0; group < Scores<Config>::kGroups; group += 2) {
        const uint4 k = LoadMatrices(
            keys + Rows::Move(own, 8 * group, step * 16 * sizeof(Cache)));
        if constexpr (kBytes) {
          MultiplyAdd<Half>(scores.at[group], q, Even(k.x), Odd(k.x));
          MultiplyAdd<Half>(scores.at[group + 1], q, Even(k.z), Odd(k.z));
          MultiplyAdd<Half>(scores.at[group], next, Even(k.y), Odd(k.y));
          MultiplyAdd<Half>(scores.at[group + 1], next, Even(k.w), Odd(k.w));
        } else {
          MultiplyAdd<Half>(scores.at[group], q, k.x, k.y);
          MultiplyAdd<Half>(scores.at[group + 1], q, k.z, k.w);
        }
      }
    }
  }

  static void Accumulate(const Scores<Config>& weights, const char* values,
                         Outputs<Config>& outputs) {
    using Rows = ValueRows<Config>;
    const int lane = threadIdx.x % 32;
    const unsigned own = Rows::Offset(lane % 16, lane / 16 * 16);
#pragma unroll
    for (int keys = 0; keys < Scores<Config>::kGroups; keys += 2) {
      const auto pair = [&](int group, int half) {
        return half < Scores<Config>::kHalves
                   ? PackPair<Half>(weights.at[group][2 * half],
                                    weights.at[group][2 * half + 1])
                   : 0;
      };
      const uint4 w = {pair(keys, 0), pair(keys, 1), pair(keys + 1, 0),
                       pair(keys + 1, 1)};
#pragma unroll
      for (int group = 0; group < Outputs<Config>::kGroups;
           group += kBytes ? 4 : 2) {
        const uint4 v = LoadMatricesTransposed(
            values + Rows::Move(own, 8 * keys, 8 * group * sizeof(Cache)));
        if constexpr (kBytes) {
          MultiplyAdd<Half>(outputs.at[group], w, Even(v.x), Even(v.y));
          MultiplyAdd<Half>(outputs.at[group + 1], w, Odd(v.x), Odd(v.y));
          MultiplyAdd<Half>(outputs.at[group + 2], w, Even(v.z), Even(v.w));
          MultiplyAdd<Half>(outputs.at[group + 3], w, Odd(v.z), Odd(v.w));
        } else {
          MultiplyAdd<Half>(outputs.at[group], w, v.x, v.y);
          MultiplyAdd<Half>(outputs.at[group + 1], w, v.z, v.w);
        }
      }
    }
  }

 private:
  using Half = typename Config::Operand;
  using Cache = typename Config::Cache;
  static constexpr bool kBytes = sizeof(Cache) == 1;
  static constexpr int kSteps = Config::kPaddedHeadDim / 16;

  // With wide heads the outputs leave no registers for the queries.
  static constexpr bool kHoldsQueries =
      4 * (kSteps + Outputs<Config>::kGroups) <= 144;

  static unsigned Even(unsigned word) {
    return WidenAlternateBytes<Cache, 0>(word);
  }
  static unsigned Odd(unsigned word) {
    return WidenAlternateBytes<Cache, 1>(word);
  }

  // This lane's four of sixteen channels, in the order that it gets keys.
  static uint2 LoadQueryPairs(const char* queries, int half, int step) {
    using Rows = QueryRows<Config>;
    const unsigned own =
        Rows::Offset(RowInWarp(0), QuadLane() * (kBytes ? 8 : 4));
    const auto at = [&](int byte) {
      return queries + Rows::Move(own, 8 * half, 32 * step + byte);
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

  uint4 LoadQueries(int step) const {
    const uint2 low = LoadQueryPairs(queries_, 0, step);
    const uint2 high =
        Config::kWarpRows > 8 ? LoadQueryPairs(queries_, 1, step) : uint2{0, 0};
    return {low.x, high.x, low.y, high.y};
  }

  uint4 Queries(int step) const {
    if constexpr (kHoldsQueries) {
      return held_[step];
    } else {
      return LoadQueries(step);
    }
  }

  const char* queries_;
  uint4 held_[kHoldsQueries ? kSteps : 1];
};

#endif

}  // namespace graft::cuda
