// Flash attention on Hopper. A block stays on its multiprocessor and takes one
// piece of work after another. One warpgroup loads; each of the others has 64
// rows, and they take turns to multiply while the rest exponentiate.
#pragma once

#include "graft/backends/cuda/kernels/flash/finish_rows.cuh"
#include "graft/backends/cuda/kernels/flash/hopper_producer.cuh"
#include "graft/backends/cuda/kernels/flash/prepare.cuh"
#include "graft/backends/cuda/kernels/flash/score_policy.cuh"

namespace graft::cuda {

template <class Config>
class Consumer {
 public:
  Consumer(const HopperLaunch& launch, int group, char* shared)
      : launch_(launch),
        p_(launch.flash.params),
        group_(group),
        pipeline_(shared) {}

  void Run() {
    if (group_ == kGroups - 1) PassTurn();
#pragma unroll 1
    for (unsigned number = 0;; ++number) {
      pipeline_.queries.AwaitFull();
      const Task<Config>& task = pipeline_.task(number);
      if (task.work.rows == 0) break;
      Attend(task);
    }
    if (group_ == 0) AwaitTurn();
  }

 private:
  static constexpr int kGroups = Config::kRowWarps / 4;
  static constexpr int kKeySteps = Config::kTileKeys / 16;
  using Weights = uint4[kKeySteps];

  static int first_row() { return threadIdx.x / 32 * Config::kWarpRows; }
  void AwaitTurn() const { SyncThreadsOf<2 * kGroupThreads>(1 + group_); }
  void PassTurn() const {
    SignalThreadsOf<2 * kGroupThreads>(group_ + 1 == kGroups ? 1 : 2 + group_);
  }

  void Attend(const Task<Config>& task) {
    const Work<Config>& work = task.work;
    if constexpr (Config::kRotary) {
      PrepareQueries(
          p_, work,
          {first_row(), min(first_row() + Config::kWarpRows, work.rows), 1},
          pipeline_.queries.buffer(), nullptr);
      ShowToAsyncUnits();
      SyncThreadsOf<kGroupThreads>(1 + kGroups + group_);
    }
    const int seen = task.seen[group_];
    OnlineSoftmax<Config> softmax;
    if (seen > 0) {
      AttendToTiles(work, seen, softmax);
    } else {
      pipeline_.queries.Release();
    }
#pragma unroll 1
    for (int i = seen; i < task.tiles; ++i) PassOver(i);
    FinishRows(launch_.flash, work, first_row(), softmax);
  }

  // The scores of one tile and the outputs of the one before it are multiplied
  // in one turn, and the softmax of the former runs beside the latter.
  void AttendToTiles(const Work<Config>& work, int count,
                     OnlineSoftmax<Config>& softmax) {
    const int keys = static_cast<int>(work.request.keys);
    Scores<Config> scores;
    Weights weights;
    int first_key = work.FirstKeyOf(0);
    const auto await = [&](const auto& ring, int key) {
      ring.AwaitFull();
      if (!GoesByCopyEngine<Config>(launch_, keys, key)) ShowToAsyncUnits();
    };
    await(pipeline_.keys, first_key);
    StartScores(scores);
    const ScorePolicy<Config> policy(p_, work, first_row(), nullptr);
    const auto weigh = [&](const auto& sides, bool last) {
      Pin(scores.at);
      pipeline_.keys.Release();
      if (last) pipeline_.queries.Release();
      policy.Apply(first_key, sides, scores);
      return softmax.Weigh(scores, policy.pending_scale());
    };

    const auto first_sides = policy.ReadSides(first_key);
    AwaitProducts<0>();
    weigh(first_sides, count == 1);
    Pack(scores, weights);
#pragma unroll 1
    for (int i = 1; i < count; ++i) {
      const int earlier_key = first_key;
      first_key = work.FirstKeyOf(i);
      await(pipeline_.keys, first_key);
      AwaitTurn();
      StartScores(scores);
      await(pipeline_.values, earlier_key);
      StartOutputs(weights, softmax.sums());
      PassTurn();
      const auto sides = policy.ReadSides(first_key);
      AwaitProducts<1>();
      const bool moved = weigh(sides, i + 1 == count);
      EndOutputs(softmax.sums());
      if (moved) softmax.Rescale();
      Pack(scores, weights);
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
      AwaitTurn();
      PassTurn();
    }
    pipeline_.values.AwaitFull();
    pipeline_.values.Release();
  }

  void StartScores(Scores<Config>& scores) const {
    const unsigned queries = pipeline_.queries.address() + group_ * 64 * 128;
    const unsigned keys = pipeline_.keys.address();
    Pin(scores.at);
    BeginProducts();
#pragma unroll
    for (int step = 0; 16 * step < Config::kHeadDim; ++step) {
      const auto within = [&](int rows) {
        return step / 4 * rows * 128 + step % 4 * 32;
      };
      Config::MultiplyKeys(
          scores.at, DescribeOperand(queries + within(Config::kBlockRows)),
          DescribeOperand(keys + within(Config::kTileKeys)), step > 0);
    }
    CommitProducts();
  }

  void StartOutputs(const Weights& weights, Outputs<Config>& outputs) const {
    const unsigned values = pipeline_.values.address();
    Pin(outputs.at);
    BeginProducts();
#pragma unroll
    for (int step = 0; step < kKeySteps; ++step) {
      Config::MultiplyValues(
          outputs.at, weights[step],
          DescribeOperand(values + step * 16 * 128, Config::kTileKeys * 128));
    }
    CommitProducts();
  }

  void EndOutputs(Outputs<Config>& outputs) {
    AwaitProducts<0>();
    Pin(outputs.at);
    pipeline_.values.Release();
  }

  static void Pack(const Scores<Config>& scores, Weights& weights) {
#pragma unroll
    for (int step = 0; step < kKeySteps; ++step) {
      weights[step] =
          scores.template Operand<typename Config::Operand>(0, step);
      uint4& w = weights[step];
      // As Pin: the next BeginProducts must come after these are written.
      asm volatile("" : "+r"(w.x), "+r"(w.y), "+r"(w.z), "+r"(w.w));
    }
  }

  const HopperLaunch& launch_;
  const Params& p_;
  int group_;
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
    Consumer<Config>(launch, group, shared).Run();
  }
}

}  // namespace graft::cuda
