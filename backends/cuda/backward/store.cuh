// Writes gradients from registers, and adds up those of splits.
#pragma once

#include "graft/backends/cuda/backward/job.cuh"
#include "graft/backends/cuda/tile/fragment.cuh"

namespace graft::cuda {

template <class Config>
inline constexpr int kPartialFloats = Config::kWidths[0] + Config::kWidths[1];

// This lane's part of a row, an element at a time.
template <class Pair, class T>
void StoreElements(Outputs<Pair>& sums, int half, float gain, T* to,
                   Int64 stride) {
  sums.ForRow(half, [&](float sum, int group, int column) {
    const int channel = Pair::template Math<Pair>::Channel(group, column);
    if (Pair::kValueDim == Pair::kPaddedValueDim || channel < Pair::kValueDim)
      to[channel * stride] = Narrow<T>(sum * gain);
  });
}

// Stores a warp's rows of one gradient, each times `gain(half)`.
template <int kPair, class Config, class Gain>
void StoreGradient(const BackwardLaunch& p, const Job<Config>& job,
                   int first_row, Outputs<PairOf<Config, kPair>>& sums,
                   Gain gain) {
  using Pair = PairOf<Config, kPair>;
  const attention::Strided& gradient = p.gradients[kPair];
#pragma unroll
  for (int half = 0; half < Outputs<Pair>::kHalves; ++half) {
    const bool real = first_row + RowInWarp(half) < job.rows;
    const int token = job.first_row + first_row + RowInWarp(half);
    if (Config::kOwnsKeys && p.splits > 1) {
      const Int64 head =
          (Int64{job.split} * p.batch + job.batch) * p.kv_heads + job.head;
      float* to = p.partials + (head * p.rows + token) * kPartialFloats<Config>;
      if (real)
        StoreElements<Pair>(sums, half, gain(half),
                            to + kPair * Config::kWidths[0], 1);
      continue;
    }
    auto* to =
        job.template Row<typename Config::Element>(gradient, job.head, token);
#if __CUDA_ARCH__ >= 800
    if constexpr (Config::kHalfProducts) {
      WriteRow<Pair>(gradient.channel, sums, half, gain(half), false,
                     real ? to : nullptr);
    } else
#endif
    {
      if (real)
        StoreElements<Pair>(sums, half, gain(half), to, gradient.channel);
    }
  }
}

// A warp to each key. Splits are added in their order.
template <class Config>
void SumSplits(const BackwardLaunch& p) {
  using Element = typename Config::Element;
  AwaitPreviousKernel();
  // Keys are split only if they are few.
  const unsigned keys = p.batch * p.kv_heads * p.rows;
  const unsigned key = (blockIdx.x * blockDim.x + threadIdx.x) / 32;
  if (key >= keys) return;
  Job<Config> job;
  job.batch = key / p.rows / p.kv_heads;
  for (int place = threadIdx.x % 32; place < kPartialFloats<Config>;
       place += 32) {
    float sum = 0;
#pragma unroll 4
    for (int split = 0; split < p.splits; ++split)
      sum += p.partials[(split * keys + key) * kPartialFloats<Config> + place];
    constexpr int kFirst = Config::kWidths[0];
    const attention::Strided& gradient = p.gradients[place >= kFirst];
    Element* to = job.template Row<Element>(gradient, key / p.rows % p.kv_heads,
                                            key % p.rows);
    to[(place < kFirst ? place : place - kFirst) * gradient.channel] =
        Narrow<Element>(sum);
  }
}

}  // namespace graft::cuda
