// The running state of a softmax-weighted sum, and how such states merge.
// Maxima stay in the scores' own units: scaling the lowest float would
// overflow.
#pragma once

#include "graft/backends/cuda/kernels/flash/fragment.cuh"
#include "graft/backends/cuda/kernels/ptx.cuh"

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
    for (int half = 0; half < kHalves; ++half) greatest_[half] = -Infinity();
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

  Outputs<Config>& sums() { return sums_; }

  // Writes the first `rows` states. Math says which channel each sum is.
  template <class Math>
  void Store(float* states, int rows) {
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      const float total = SumAcrossLanes<4>(total_[half]);
      if (RowInWarp(half) >= rows) continue;
      float* state = states + RowInWarp(half) * kStateFloats<Config>;
      sums_.ForRow(half, [&](float sum, int group, int column) {
        state[Math::Channel(group, column)] = sum;
      });
      if (QuadLane() == 0)
        *reinterpret_cast<float4*>(state + Config::kPaddedValueDim) = {
            greatest_[half], total, 0, 0};
    }
  }

 private:
  static constexpr int kHalves = Scores<Config>::kHalves;

  Outputs<Config> sums_;
  float greatest_[kHalves];
  float total_[kHalves] = {};  // Of this lane's columns.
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
