// Flash attention on Hopper. A block stays on its multiprocessor and takes one
// piece of work after another. One warpgroup loads; each of the others has 64
// rows, and they take turns to multiply while the rest exponentiate.
#pragma once

#include "graft/backends/cuda/flash/finish_rows.cuh"
#include "graft/backends/cuda/flash/hopper_producer.cuh"
#include "graft/backends/cuda/flash/hopper_queries.cuh"
#include "graft/backends/cuda/flash/hopper_wide.cuh"
#include "graft/backends/cuda/flash/score_policy.cuh"
#include "graft/backends/cuda/tile/hopper_products.cuh"

namespace graft::cuda {

template <class Config>
class Consumer {
 public:
  Consumer(const HopperLaunch& launch, int group, char* shared)
      : launch_(launch),
        p_(launch.flash.params),
        group_(group),
        turns_(group),
        pipeline_(shared) {}

  void Run() {
    turns_.Open();
#pragma unroll 1
    for (unsigned number = 0;; ++number) {
      pipeline_.queries.AwaitFull();
      const Task<Config>& task = pipeline_.task(number);
      if (task.work.rows == 0) break;
      Attend(task);
    }
    turns_.Close();
  }

 private:
  static constexpr int kGroups = Config::kRowWarps / 4;
  using Weights = uint4[Config::kTileKeys / 16];

  static int first_row() { return threadIdx.x / 32 * Config::kWarpRows; }

  void Attend(const Task<Config>& task) {
    const Work<Config>& work = task.work;
    RotateQueries(p_, work, first_row(), pipeline_.queries.buffer(),
                  1 + kGroups + group_);
    const int seen = task.seen[group_];
    OnlineSoftmax<Config> softmax;
    if (seen > 0) {
      AttendToTiles(task, seen, softmax);
    } else {
      pipeline_.queries.Release();
    }
#pragma unroll 1
    for (int i = seen; i < task.tiles; ++i) PassOver(i);
    FinishRows(launch_.flash, work, first_row(), softmax);
  }

  // The scores of one tile and the outputs of the one before it are multiplied
  // in one turn, and the softmax of the former runs beside the latter.
  void AttendToTiles(const Task<Config>& task, int count,
                     OnlineSoftmax<Config>& softmax) {
    const Work<Config>& work = task.work;
    const int keys = static_cast<int>(work.request.keys);
    Scores<Config> scores;
    Weights weights;
    int first_key = work.FirstKeyOf(0);
    const auto await = [&](const auto& ring, int key) {
      ring.AwaitFull();
      if (!GoesByTma<Config>(launch_, keys, key)) ShowToAsyncUnits();
    };
    await(pipeline_.keys, first_key);
    StartScores(scores);
    const ScorePolicy<Config> policy(p_, work, first_row(), nullptr,
                                     task.plain[group_]);
    const auto weigh = [&](const auto& sides, bool last) {
      Pin(scores.at);
      pipeline_.keys.Release();
      if (last) pipeline_.queries.Release();
      const float scale = policy.Apply(first_key, sides, scores);
      return softmax.template Weigh<ScorePolicy<Config>::kOneScale>(scores,
                                                                    scale);
    };

    const auto first_sides = policy.ReadSides(first_key);
    AwaitProducts<0>();
    weigh(first_sides, count == 1);
    PackFactors<typename Config::Operand>(scores, weights);
#pragma unroll 1
    for (int i = 1; i < count; ++i) {
      const int earlier_key = first_key;
      first_key = work.FirstKeyOf(i);
      await(pipeline_.keys, first_key);
      turns_.Await();
      StartScores(scores);
      await(pipeline_.values, earlier_key);
      StartOutputs(weights, softmax.sums());
      turns_.Pass();
      const auto sides = policy.ReadSides(first_key);
      AwaitProducts<1>();
      const bool moved = weigh(sides, i + 1 == count);
      EndOutputs(softmax.sums());
      if (moved) softmax.Rescale();
      PackFactors<typename Config::Operand>(scores, weights);
    }
    await(pipeline_.values, first_key);
    StartOutputs(weights, softmax.sums());
    EndOutputs(softmax.sums());
    softmax.ScaleMaxima(policy.pending_scale());
  }

  void PassOver(int tile) {
    pipeline_.keys.AwaitFull();
    pipeline_.keys.Release();
    if (tile > 0) {
      turns_.Await();
      turns_.Pass();
    }
    pipeline_.values.AwaitFull();
    pipeline_.values.Release();
  }

  void StartScores(Scores<Config>& scores) const {
    StartDotProducts<Config>(pipeline_.queries.address(), group_,
                             pipeline_.keys.address(), scores);
  }

  void StartOutputs(const Weights& weights, Outputs<Config>& outputs) const {
    const unsigned values = pipeline_.values.address();
    Pin(outputs.at);
    BeginProducts();
    AddRows<Config>(weights, values, outputs);
    CommitProducts();
  }

  void EndOutputs(Outputs<Config>& outputs) {
    AwaitProducts<0>();
    Pin(outputs.at);
    pipeline_.values.Release();
  }

  const HopperLaunch& launch_;
  const Params& p_;
  int group_;
  Turns<kGroups> turns_;
  Pipeline<Config> pipeline_;
};

template <class Config>
void FlashOnHopper(const HopperLaunch& launch) {
  extern __shared__ __align__(1024) char shared[];
  if (threadIdx.x == 0) Pipeline<Config>(shared).Init();
  __syncthreads();
  AwaitPreviousKernel();
  const int group = Uniform(threadIdx.x / kGroupThreads);
  if (group == Config::kThreads / kGroupThreads) {
    LowerRegisters<Config::kProducerRegisters>();
    if (Uniform(threadIdx.x % kGroupThreads / kLoadingThreads) == 0) {
      ProduceTiles(launch, Pipeline<Config>(shared));
    } else {
      ProduceQueries(launch, Pipeline<Config>(shared));
    }
  } else {
    RaiseRegisters<Config::kConsumerRegisters>();
    if constexpr (Config::kChannelWarps == 1) {
      Consumer<Config>(launch, group, shared).Run();
    } else if (group == 0) {
      WideConsumer<Config, 0>(launch, shared).Run();
    } else {
      WideConsumer<Config, 1>(launch, shared).Run();
    }
  }
}

}  // namespace graft::cuda
