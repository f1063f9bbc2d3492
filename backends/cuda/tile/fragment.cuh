// A matrix of 8, 16 or 32 rows spread over a warp, as tensor cores lay it out.
#pragma once

#include "graft/backends/cuda/tile/ptx.cuh"

namespace graft::cuda {

// A lane holds row `RowInWarp(half)` for each half of a slab of 16 rows, and of
// every eight columns the two from `2 * QuadLane()` on.
inline int QuadLane() { return threadIdx.x % 4; }
inline int RowInWarp(int half) { return threadIdx.x % 32 / 4 + 8 * half; }

template <int kRows, int kColumns>
struct Fragment {
  static constexpr int kHalves = kRows / 8;
  static constexpr int kSlabs = (kRows + 15) / 16;
  static constexpr int kGroups = kColumns / 8;

  float at[kGroups][4 * kSlabs] = {};

  // What one product adds to: 16 rows of 8 columns.
  float* Tile(int slab, int group) { return at[group] + 4 * slab; }

  // Calls `visit(element, group, column of the pair)` along one of the rows.
  template <class Visit>
  void ForRow(int half, Visit visit) {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      visit(at[group][2 * half], group, 0);
      visit(at[group][2 * half + 1], group, 1);
    }
  }

  // Calls `visit(element, group, place in the group)` on all of them.
  template <class Visit>
  void ForEach(Visit visit) {
#pragma unroll
    for (int i = 0; i < kGroups * 2 * kHalves; ++i)
      visit(at[i / (2 * kHalves)][i % (2 * kHalves)], i / (2 * kHalves),
            i % (2 * kHalves));
  }

#if __CUDA_ARCH__ >= 800
  // Sixteen columns of a slab, rounded, as the left factor of a product.
  template <class Half>
  uint4 Operand(int slab, int slice) const {
    const auto pair = [&](int group, int half) {
      return half < kHalves
                 ? PackPair<Half>(at[group][2 * half], at[group][2 * half + 1])
                 : 0;
    };
    return {pair(2 * slice, 2 * slab), pair(2 * slice, 2 * slab + 1),
            pair(2 * slice + 1, 2 * slab), pair(2 * slice + 1, 2 * slab + 1)};
  }
#endif
};

template <class Config>
using Scores = Fragment<Config::kWarpRows, Config::kTileKeys>;

// The warps that share the channels of the same rows, where one has too few
// registers for them.
template <class Config>
constexpr int ChannelWarps() {
  if constexpr (requires { Config::kChannelWarps; })
    return Config::kChannelWarps;
  return 1;
}
template <class Config>
inline constexpr int kWarpChannels =
    Config::kPaddedValueDim / ChannelWarps<Config>();

// Which of them this is.
template <class Config>
int ChannelPart() {
  if constexpr (ChannelWarps<Config>() > 1)
    return threadIdx.x / 32 / Config::kRowWarps % Config::kChannelWarps;
  return 0;
}

// Calls `visit.operator()<part>()`.
template <class Config, class Visit>
void WithChannelPart(Visit visit) {
  static_assert(ChannelWarps<Config>() <= 2);
  if (ChannelPart<Config>() == 0) return visit.template operator()<0>();
  visit.template operator()<ChannelWarps<Config>() - 1>();
}

template <class Config>
using Outputs = Fragment<Config::kWarpRows, kWarpChannels<Config>>;

inline int KeyInTile(int group, int column) {
  return 8 * group + 2 * QuadLane() + column;
}

struct ChannelsInOrder {
  static int Channel(int group, int column) { return KeyInTile(group, column); }
};

// Word i of lane j becomes word j of lane i, within each four lanes.
inline uint4 TransposeQuad(uint4 words) {
  const auto exchange = [](unsigned& low, unsigned& high, int distance) {
    const bool upper = (QuadLane() & distance) != 0;
    const unsigned got =
        __shfl_xor_sync(kAllLanes, upper ? low : high, distance);
    low = upper ? got : low;
    high = upper ? high : got;
  };
  exchange(words.x, words.y, 1);
  exchange(words.z, words.w, 1);
  exchange(words.x, words.z, 2);
  exchange(words.y, words.w, 2);
  return words;
}

#if __CUDA_ARCH__ >= 800
// Writes this lane's part of a row; `to` is null for a row of padding.
template <class Config>
void WriteRow(Int64 channel_stride, const Outputs<Config>& sums, int half,
              float gain, bool zero, typename Config::Element* to) {
  using Element = typename Config::Element;
  const auto output = [&](int group, int column) {
    return sums.at[group][2 * half + column] * gain;
  };
  constexpr int kGroups = ChannelWarps<Config>() > 1
                              ? Outputs<Config>::kGroups
                              : (Config::kValueDim + 7) / 8;
  const int before = ChannelPart<Config>() * kWarpChannels<Config>;
  if constexpr (Config::kOutputCopyBytes == 16) {
#pragma unroll
    for (int first = 0; first < kGroups; first += 4) {
      const auto pair = [&](int group) {
        return group >= kGroups || zero
                   ? 0
                   : PackPair<Element>(output(group, 0), output(group, 1));
      };
      const uint4 eight = TransposeQuad(
          {pair(first), pair(first + 1), pair(first + 2), pair(first + 3)});
      const int group = before / 8 + first + QuadLane();
      if (to != nullptr && group < Config::kValueDim / 8)
        __stwb(reinterpret_cast<uint4*>(to) + group, eight);
    }
  } else {
#pragma unroll
    for (int i = 0; i < 2 * kGroups; ++i) {
      const int channel = before + KeyInTile(i / 2, i % 2);
      if (to != nullptr && channel < Config::kValueDim)
        to[channel * channel_stride] =
            Narrow<Element>(zero ? 0 : output(i / 2, i % 2));
    }
  }
}
#endif

}  // namespace graft::cuda
