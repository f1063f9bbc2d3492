// The consumers of the Hopper kernel for wide or latent heads. Two warpgroups
// have the same 64 rows, and half of the outputs' channels each. The first also
// scores the keys, and hands the weights to the second, thread to thread.
#pragma once

#include "graft/backends/cuda/flash/finish_rows.cuh"
#include "graft/backends/cuda/flash/hopper_pipeline.cuh"
#include "graft/backends/cuda/flash/hopper_queries.cuh"
#include "graft/backends/cuda/flash/score_policy.cuh"
#include "graft/backends/cuda/tile/hopper_products.cuh"

namespace graft::cuda {

template <class Config, int kPart>
class WideConsumer {
 public:
  WideConsumer(const HopperLaunch& launch, char* shared)
      : launch_(launch),
        p_(launch.flash.params),
        pipeline_(shared),
        handed_(*reinterpret_cast<Handed*>(shared + Pipeline<Config>::kBytes)) {
  }

  void Run() {
    if (kPart == 1) SignalThreadsOf<kBoth>(kTaken);
#pragma unroll 1
    for (unsigned number = 0;; ++number) {
      pipeline_.queries.AwaitFull();
      const Task<Config>& task = pipeline_.task(number);
      if (task.work.rows == 0) break;
      OnlineSoftmax<Config> softmax;
      if constexpr (kPart == 0) {
        Lead(task, softmax);
      } else {
        Follow(task, softmax);
      }
      FinishRows(launch_.flash, task.work, first_row(), softmax);
    }
    if (kPart == 0) SyncThreadsOf<kBoth>(kTaken);
  }

 private:
  static constexpr int kSlices = Config::kTileKeys / 16;
  static constexpr int kBoth = 2 * kGroupThreads;
  enum Barrier { kGiven = 1, kTaken, kPrepared };
  using Weights = uint4[kSlices];

  struct Handed {
    uint4 weights[kSlices][kGroupThreads];
    float2 decays[kGroupThreads];
  };
  static_assert(Pipeline<Config>::kBytes + sizeof(Handed) <=
                Config::kSharedBytes);

  static int thread() { return threadIdx.x % kGroupThreads; }
  static int first_row() { return thread() / 32 * Config::kWarpRows; }

  // The leader's `use` writes, and the follower's reads.
  template <class Use>
  static void HandOver(Use use) {
    SyncThreadsOf<kBoth>(kPart == 0 ? kTaken : kGiven);
    use();
    SignalThreadsOf<kBoth>(kPart == 0 ? kGiven : kTaken);
  }

  template <class Ring>
  void Await(const Ring& ring, const Work<Config>& work, int tile) const {
    ring.AwaitFull();
    if (!GoesByTma<Config>(launch_, work.request.keys, work.FirstKeyOf(tile)))
      ShowToAsyncUnits();
  }

  void Score(const Work<Config>& work, int tile, Scores<Config>& scores) {
    if (Config::kKeyDim > 0) Await(pipeline_.keys, work, tile);
    if (kLatentChannels<Config> > 0) Await(pipeline_.values, work, tile);
    StartDotProducts<Config, kLatentChannels<Config>>(
        pipeline_.queries.address(), 0, pipeline_.keys.address(), scores,
        pipeline_.values.address());
  }

  void AddValues(const Work<Config>& work, int tile, const Weights& weights,
                 Outputs<Config>& sums) {
    Await(pipeline_.values, work, tile);
    Pin(sums.at);
    BeginProducts();
    AddRows<Config>(weights,
                    pipeline_.values.address() +
                        kPart * kWarpChannels<Config> * 2 * Config::kTileKeys,
                    sums);
    CommitProducts();
    AwaitProducts<0>();
    Pin(sums.at);
    pipeline_.values.Release();
  }

  void Lead(const Task<Config>& task, OnlineSoftmax<Config>& softmax) {
    const Work<Config>& work = task.work;
    RotateQueries(p_, work, first_row(), pipeline_.queries.buffer(), kPrepared);
    const ScorePolicy<Config> policy(p_, work, first_row(), nullptr,
                                     task.plain[0]);
    const int tiles = task.tiles;
    if (tiles == 0) pipeline_.queries.Release();
#pragma unroll 1
    for (int i = 0; i < tiles; ++i) {
      Scores<Config> scores;
      Score(work, i, scores);
      const int first_key = work.FirstKeyOf(i);
      const auto sides = policy.ReadSides(first_key);
      AwaitProducts<0>();
      Pin(scores.at);
      if (Config::kKeyDim > 0) pipeline_.keys.Release();
      if (i + 1 == tiles) pipeline_.queries.Release();
      const float scale = policy.Apply(first_key, sides, scores);
      const bool moved =
          softmax.template Weigh<ScorePolicy<Config>::kOneScale>(scores, scale);
      Weights weights;
      PackFactors<typename Config::Operand>(scores, weights);
      HandOver([&] {
#pragma unroll
        for (int j = 0; j < kSlices; ++j)
          handed_.weights[j][thread()] = weights[j];
        handed_.decays[thread()] = moved ? softmax.decays() : float2{1, 1};
      });
      if (moved) softmax.Rescale();
      AddValues(work, i, weights, softmax.sums());
    }
    softmax.ScaleMaxima(policy.pending_scale());
    HandOver([&] {
      handed_.weights[0][thread()] = __builtin_bit_cast(uint4, softmax.ends());
    });
  }

  void Follow(const Task<Config>& task, OnlineSoftmax<Config>& softmax) {
    const int tiles = task.tiles;
    pipeline_.queries.Release();
#pragma unroll 1
    for (int i = 0; i < tiles; ++i) {
      Weights weights;
      float2 decays;
      HandOver([&] {
#pragma unroll
        for (int j = 0; j < kSlices; ++j) {
          weights[j] = handed_.weights[j][thread()];
          Pin(weights[j]);
        }
        decays = handed_.decays[thread()];
      });
      softmax.FollowDecays(decays);
      if (__any_sync(kAllLanes, decays.x != 1 || decays.y != 1))
        softmax.Rescale();
      AddValues(task.work, i, weights, softmax.sums());
    }
    HandOver([&] {
      softmax.FollowEnds(
          __builtin_bit_cast(float4, handed_.weights[0][thread()]));
    });
  }

  const HopperLaunch& launch_;
  const Params& p_;
  Pipeline<Config> pipeline_;
  Handed& handed_;
};

}  // namespace graft::cuda
