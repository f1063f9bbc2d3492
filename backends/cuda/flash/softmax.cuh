// The running state of a softmax-weighted sum, and how such states merge.
// Maxima stay in the scores' own units: scaling the lowest float would
// overflow.
#pragma once

#include "graft/backends/cuda/tile/fragment.cuh"

namespace graft::cuda {

// What to subtract from scores. While all are -inf, their weights are zero.
inline float ShiftFor(float greatest) {
  return greatest == -Infinity() ? 0 : greatest;
}

// In memory, a row's state is its weighted sums, its maximum and its total.
template <class Config>
inline constexpr int kStateFloats = Config::kPaddedValueDim + 4;

// The states of a warp's rows, in registers.
template <class Config>
class OnlineSoftmax {
 public:
  OnlineSoftmax() {
#pragma unroll
    for (int half = 0; half < kHalves; ++half)
      greatest_[half] = limit_[half] = -Infinity();
  }

  // Turns scores into weights, and rescales the sums so far to match.
  void Absorb(Scores<Config>& scores) {
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      float greatest = greatest_[half];
      scores.ForRow(half, [&](float score, int, int) {
        greatest = fmaxf(greatest, score);
      });
      greatest = MaxAcrossLanes<4>(greatest);
      const float shift = ShiftFor(greatest);
      const float decay = FastExp(greatest_[half] - shift);
      greatest_[half] = greatest;
      float total = 0;
      scores.ForRow(half, [&](float& score, int, int) {
        total += score = FastExp(score - shift);
      });
      total_[half] = total_[half] * decay + total;
      sums_.ForRow(half, [&](float& sum, int, int) { sum *= decay; });
    }
  }

  // A cheaper Absorb for many rows in half precision, on scores that are still
  // to be multiplied by a positive `scale`. The maxima follow the scores only
  // when a weight would pass 2^headroom, so most tiles need neither shuffles
  // nor rescaling. Returns whether Rescale must come before these weights are
  // added. Unless all calls have one scale, the maxima are kept scaled.
  template <bool kOneScale = true>
  bool Weigh(Scores<Config>& scores, float scale, float headroom = 8) {
    const float rate = scale * kLog2E;
    float most[kHalves];
    bool exceeds = false;
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      // Two chains, since each maximum waits for the one before.
      float pair[2] = {-Infinity(), -Infinity()};
      scores.ForRow(half, [&](float score, int group, int column) {
        pair[column] = group == 0 ? score : fmaxf(pair[column], score);
      });
      most[half] = fmaxf(pair[0], pair[1]);
      if (!kOneScale) most[half] = __fmul_rn(most[half], scale);
      exceeds |= most[half] > limit_[half];
    }
    const bool moved = __any_sync(kAllLanes, exceeds);
    if (moved) {
#pragma unroll
      for (int half = 0; half < kHalves; ++half)
        Follow<kOneScale>(half, most[half], scale, headroom, scores);
    }
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      scores.ForRow(half, [&](float& score, int, int) {
        total_[half] += score = FastExp2(fmaf(score, rate, -shift_[half]));
      });
    }
    return moved;
  }

  void Rescale() {
    sums_.ForEach(
        [&](float& sum, int, int place) { sum *= decay_[place / 2]; });
  }

  // For a warp that adds up other channels by the weights of this one: what its
  // Rescale is to do, and at the end the maxima and this lane's totals.
  float2 decays() const { return {decay_[0], decay_[1]}; }
  void FollowDecays(float2 decays) {
    decay_[0] = decays.x, decay_[1] = decays.y;
  }
  float4 ends() const {
    return {greatest_[0], greatest_[1], total_[0], total_[1]};
  }
  void FollowEnds(float4 ends) {
    greatest_[0] = ends.x, greatest_[1] = ends.y;
    total_[0] = ends.z, total_[1] = ends.w;
  }

  // Ends a run of Weigh calls with this scale.
  void ScaleMaxima(float scale) {
#pragma unroll
    for (float& greatest : greatest_) greatest = __fmul_rn(greatest, scale);
  }

  Outputs<Config>& sums() { return sums_; }
  float greatest(int half) const { return greatest_[half]; }
  // Whole warps call it.
  float Total(int half) const { return SumAcrossLanes<4>(total_[half]); }

  // Writes the first `rows` states. Math says which channel each sum is.
  template <class Math>
  void Store(float* states, int rows) {
    const int part = ChannelPart<Config>();
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      const float total = Total(half);
      if (RowInWarp(half) >= rows) continue;
      float* state = states + RowInWarp(half) * kStateFloats<Config>;
      sums_.ForRow(half, [&](float sum, int group, int column) {
        float* to =
            state + part * kWarpChannels<Config> + Math::Channel(group, column);
        if constexpr (!Config::kFinishesRows) {
          *to = sum;
        } else if (column == 0) {
          *reinterpret_cast<float2*>(to) = {sum, sums_.at[group][2 * half + 1]};
        }
      });
      if (QuadLane() == 0 && part == 0)
        *reinterpret_cast<float4*>(state + Config::kPaddedValueDim) = {
            greatest_[half], total, 0, 0};
    }
  }

 private:
  static constexpr int kHalves = Scores<Config>::kHalves;

  template <bool kOneScale>
  void Follow(int half, float most, float scale, float headroom,
              Scores<Config>& scores) {
    const float rate = kOneScale ? scale * kLog2E : kLog2E;
    const float greatest = fmaxf(greatest_[half], MaxAcrossLanes<4>(most));
    const float base = ShiftFor(greatest);
    decay_[half] = FastExp2((greatest_[half] - base) * rate);
    total_[half] *= decay_[half];
    greatest_[half] = greatest;
    shift_[half] = base * rate;
    limit_[half] = greatest + __fdividef(headroom, rate);
    if (fabsf(shift_[half]) <= 256) return;
    // The rounding of so large a shift would show in the weights. Such a row
    // comes here for every tile, and subtracts first.
    const float inverse = __fdividef(1, scale);
    scores.ForRow(half, [&](float& score, int, int) {
      score =
          kOneScale ? score - base : (__fmul_rn(score, scale) - base) * inverse;
    });
    shift_[half] = 0;
    limit_[half] = -Infinity();
  }

  Outputs<Config> sums_;
  float greatest_[kHalves];
  float total_[kHalves] = {};  // Of this lane's columns.
  // For Weigh: the score that moves the maximum, what is subtracted from the
  // exponents, and the factor that the sums are owed.
  float limit_[kHalves];
  float shift_[kHalves] = {};
  float decay_[kHalves] = {};
};

// Four channels of one row's state.
struct StateSlice {
  float sums[4] = {};
  float greatest = -Infinity();
  float total = 0;
};

// One channel slice of a state as it is stored.
struct StoredSlice {
  float4 sums;
  float2 tail;
};

// Merges `count` states in their order. `read(i)` gives one, and is called for
// `kBatch` at a time so that their loads are all in flight at once.
template <int kBatch, class Read>
StateSlice MergeStates(int count, Read read) {
  StateSlice merged;
  int first = 0;
#pragma unroll 1
  do {
    StoredSlice batch[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) batch[i] = read(min(first + i, count - 1));
    const float before = merged.greatest;
#pragma unroll
    for (const StoredSlice& state : batch)
      merged.greatest = fmaxf(merged.greatest, state.tail.x);
    const float shift = ShiftFor(merged.greatest);
    const float decay = FastExp(before - shift);
    merged.total *= decay;
#pragma unroll
    for (float& sum : merged.sums) sum *= decay;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      // Not a branch, behind which a load would wait for the others.
      const float weight =
          FastExp(first + i < count ? batch[i].tail.x - shift : -Infinity());
      merged.total += weight * batch[i].tail.y;
      merged.sums[0] += weight * batch[i].sums.x;
      merged.sums[1] += weight * batch[i].sums.y;
      merged.sums[2] += weight * batch[i].sums.z;
      merged.sums[3] += weight * batch[i].sums.w;
    }
    first += kBatch;
  } while (first < count);
  return merged;
}

}  // namespace graft::cuda
