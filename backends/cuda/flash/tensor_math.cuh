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
#pragma unroll
    for (int i = 0; kHoldsQueries && i < kSlabs * kDepthSlices; ++i)
      held_[i] = LoadQueries(i / kDepthSlices, i % kDepthSlices);
  }

  static int Channel(int group, int column) {
    return kBytes ? 16 * (group / 2) + 4 * QuadLane() + 2 * column + group % 2
                  : KeyInTile(group, column);
  }

  void Score(const char* keys, Scores<Config>& scores) const {
#pragma unroll
    for (int slice = 0; slice < kDepthSlices; slice += kBytes ? 2 : 1) {
      // With bytes, the second is the next slice; otherwise, the next slab.
      const uint4 q = Queries(0, slice);
      const uint4 second = kBytes       ? Queries(0, slice + 1)
                           : kSlabs > 1 ? Queries(1, slice)
                                        : q;
#pragma unroll
      for (int group = 0; group < Scores<Config>::kGroups; group += 2) {
        const uint4 k = LoadMatrices(KeyRows<Config>::Across(
            keys, 8 * group, slice * 16 * sizeof(Cache)));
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

  static void Accumulate(const Scores<Config>& weights, const char* values,
                         Outputs<Config>& outputs) {
#pragma unroll
    for (int slice = 0; slice < Config::kTileKeys / 16; ++slice) {
      const uint4 w = weights.template Operand<Half>(0, slice);
      const uint4 second = weights.template Operand<Half>(kSlabs - 1, slice);
#pragma unroll
      for (int group = 0; group < Outputs<Config>::kGroups;
           group += kBytes ? 4 : 2) {
        const uint4 v = LoadMatricesTransposed(ValueRows<Config>::Down(
            values, 16 * slice, 8 * group * sizeof(Cache)));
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

 private:
  using Half = typename Config::Operand;
  using Cache = typename Config::Cache;
  static constexpr bool kBytes = sizeof(Cache) == 1;
  static constexpr int kDepthSlices = Config::kPaddedHeadDim / 16;

  static constexpr int kSlabs = Scores<Config>::kSlabs;
  static_assert(kSlabs <= (kBytes ? 1 : 2));

  // With wide heads the outputs leave no registers for the queries.
  static constexpr bool kHoldsQueries =
      4 * kSlabs * (kDepthSlices + Outputs<Config>::kGroups) <= kRegisters;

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
      return held_[slab * kDepthSlices + slice];
    } else {
      return LoadQueries(slab, slice);
    }
  }

  const char* queries_;
  uint4 held_[kHoldsQueries ? kSlabs * kDepthSlices : 1];
};

#endif

}  // namespace graft::cuda
