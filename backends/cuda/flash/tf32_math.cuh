// The two products of f32 attention on tensor cores (sm_80 and later), each as
// three TF32 products: both factors are split into a high and a low part, and
// only low times low is left out.
#pragma once

#include "graft/backends/cuda/flash/loader.cuh"
#include "graft/backends/cuda/tile/fragment.cuh"

namespace graft::cuda {

#if __CUDA_ARCH__ >= 800

// Tensor cores round their sums towards zero. So that this does not build up,
// small terms have sums of their own, and a tile's outputs start from zero.
//
// With `kMirrored`, a score has the bits that it has without when the queries
// and the keys change places.
template <class Config, bool kMirrored = false>
class Tf32Math {
 public:
  // `queries` is the warp's first row.
  explicit Tf32Math(const char* queries) : queries_(queries) {}

  // A lane reads four neighbouring channels of a value, one for each group.
  static int Channel(int group, int column) {
    return 32 * (group / 4) + 8 * QuadLane() + 4 * column + group % 4;
  }

  void Score(const char* keys, Scores<Config>& scores) const {
    Scores<Config> small;
#pragma unroll
    for (int slice = 0; 8 * slice < Config::kHeadDim; ++slice) {
      const Parts q =
          Split(LoadMatrices(QueryRows<Config>::Down(queries_, 0, 32 * slice)));
#pragma unroll
      for (int group = 0; group < kKeyGroups; group += 2) {
        const Parts k = Split(
            LoadMatrices(KeyRows<Config>::Across(keys, 8 * group, 32 * slice)));
        Multiply(scores.at[group], small.at[group], q, {k.high.x, k.high.y},
                 {k.low.x, k.low.y});
        Multiply(scores.at[group + 1], small.at[group + 1], q,
                 {k.high.z, k.high.w}, {k.low.z, k.low.w});
      }
    }
    scores.ForEach([&](float& score, int group, int i) {
      score += Correction(small.at[group][i]);
    });
  }

  // A product's keys may come in any order, so a lane's two neighbouring
  // weights stand for its keys of the first and of the second half.
  static void Accumulate(const Scores<Config>& weights, const char* values,
                         Outputs<Config>& outputs) {
    using Rows = ValueRows<Config>;
    Parts w[kKeyGroups];
#pragma unroll
    for (int keys = 0; keys < kKeyGroups; ++keys) {
      const auto bits = [&](int i) {
        return __float_as_uint(weights.at[keys][i]);
      };
      w[keys] = Split({bits(0), bits(2), bits(1), bits(3)});
    }
#pragma unroll
    for (int group = 0; group < Outputs<Config>::kGroups; group += 4) {
      Fragment<16, 32> large;
      Fragment<16, 32> small;
#pragma unroll
      for (int keys = 0; keys < kKeyGroups; ++keys) {
        const auto load = [&](int key) {
          const unsigned own =
              Rows::Offset(2 * QuadLane() + key, 16 * RowInWarp(0));
          return Split(*reinterpret_cast<const uint4*>(
              values + Rows::Move(own, 8 * keys, 32 * group)));
        };
        const auto [high, low] = load(0);
        const auto [next_high, next_low] = load(1);
        Multiply(large.at[0], small.at[0], w[keys], {high.x, next_high.x},
                 {low.x, next_low.x});
        Multiply(large.at[1], small.at[1], w[keys], {high.y, next_high.y},
                 {low.y, next_low.y});
        Multiply(large.at[2], small.at[2], w[keys], {high.z, next_high.z},
                 {low.z, next_low.z});
        Multiply(large.at[3], small.at[3], w[keys], {high.w, next_high.w},
                 {low.w, next_low.w});
      }
      large.ForEach([&](float sum, int j, int i) {
        outputs.at[group + j][i] += sum + small.at[j][i];
      });
    }
  }

 private:
  static constexpr int kKeyGroups = Scores<Config>::kGroups;
  static_assert(Config::kWarpRows == 16 && Config::kPaddedValueDim % 32 == 0);

  struct Parts {
    uint4 high;
    uint4 low;
  };

  static Parts Split(uint4 x) {
    const auto high = [](unsigned bits) { return bits & 0xffffe000; };
    const auto low = [&](unsigned bits) {
      return __float_as_uint(__uint_as_float(bits) -
                             __uint_as_float(high(bits)));
    };
    return {{high(x.x), high(x.y), high(x.z), high(x.w)},
            {low(x.x), low(x.y), low(x.z), low(x.w)}};
  }

  // The low part of an infinite factor is NaN. The large sum is right without
  // it, and is NaN itself if a factor is.
  static float Correction(float small) { return fmaxf(small, -0x1p127F); }

  static void Multiply(float* large, float* small, const Parts& a, uint2 high,
                       uint2 low) {
    if (!kMirrored) MultiplyAdd<float>(small, a.low, high.x, high.y);
    MultiplyAdd<float>(large, a.high, high.x, high.y);
    MultiplyAdd<float>(small, a.high, low.x, low.y);
    if (kMirrored) MultiplyAdd<float>(small, a.low, high.x, high.y);
  }

  const char* queries_;
};

#endif

}  // namespace graft::cuda
