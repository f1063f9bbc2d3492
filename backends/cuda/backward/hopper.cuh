// A backward pass on Hopper. A block stays on its multiprocessor and takes one
// job after another. One warp loads, and each other warpgroup owns 64 rows.
//
// Own rows are read from shared memory for every product. Holding them in
// registers is no faster, and ptxas 13.0 then overwrites them in some loops.
#pragma once

#include "graft/backends/cuda/backward/gradients.cuh"
#include "graft/backends/cuda/backward/hopper_producer.cuh"
#include "graft/backends/cuda/tile/hopper_products.cuh"

namespace graft::cuda {

template <class Config>
class BackwardConsumer {
 public:
  BackwardConsumer(const BackwardLaunch& p, int group, char* shared)
      : p_(p), group_(group), turns_(group), pipeline_(shared) {}

  void Run() {
    if constexpr (kLags) turns_.Open();
#pragma unroll 1
    for (;;) {
      pipeline_.own.AwaitFull();
      const Job<Config> job = ReadJob();
      if (job.rows == 0) break;
      Do(job);
      // Or the compiler takes the whole loop for divergent.
      __syncwarp();
    }
    if constexpr (kLags) turns_.Close();
  }

 private:
  using Layout = BackwardLayout<Config>;
  using Ring = typename BackwardPipeline<Config>::TileRing;
  using Sums = SumsOf<Config>;
  static constexpr int kGroups = Config::kBlockRows / kGroupRows;
  // As in the forward kernel, the sums of one round start with the scores of
  // the next, and the warpgroups take turns. Keys leave no registers for that.
  static constexpr bool kLags = !Config::kOwnsKeys;

  // A round's two products, and what they become.
  struct Terms {
    Scores<Config> scores;
    Scores<Config> slopes;
    uint4 first[Config::kTileKeys / 16];
    uint4 second[Config::kTileKeys / 16];
  };

  static int first_row() { return threadIdx.x / 32 * Config::kWarpRows; }

  // What follows from it then stays in uniform registers, where the products
  // want their addresses.
  Job<Config> ReadJob() const {
    const Job<Config>& job = pipeline_.job();
    return {Uniform(job.batch),
            Uniform(job.head),
            Uniform(job.kv_head),
            Uniform(job.first_row),
            Uniform(job.rows),
            Uniform(job.split),
            {Uniform(job.rounds.begin), Uniform(job.rounds.end)}};
  }

  void Do(const Job<Config>& job) {
    Sums sums;
    if constexpr (!Config::kOwnsKeys) FindMeans(sums);
    const Rounds seen = job.SeenBy(p_, group_ * kGroupRows, kGroupRows);
    PassOver(seen.begin - job.rounds.begin);
    if (seen.begin < seen.end) TakeRounds(job, seen, sums);
    pipeline_.own.Release();
    PassOver(job.rounds.end - seen.end);
    sums.Finish(p_, job, first_row());
  }

  void FindMeans(Sums& sums) {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      pipeline_.tiles.AwaitFull();
      if (group == group_) {
        Scores<Config> products;
        StartScores<1>(products);
        AwaitProducts<0>();
        Pin(products.at);
        sums.TakeMeans(products, first_row() % kGroupRows / 8);
      }
      pipeline_.tiles.Release();
    }
  }

  // Rounds that are hidden from all rows of the warpgroup.
  void PassOver(int rounds) {
#pragma unroll 1
    for (; rounds > 0; --rounds) {
      pipeline_.tiles.AwaitFull();
      pipeline_.tiles.Release();
      if constexpr (kLags) {
        turns_.Await();
        turns_.Pass();
      }
    }
  }

  void TakeRounds(const Job<Config>& job, Rounds rounds, Sums& sums) {
    Ring summed = pipeline_.tiles;
    RoundCursor<Config> cursor(p_, rounds.begin);
    Terms terms;
    const auto finish = [&] {
      StartSums(summed, terms, sums);
      EndSums(summed, sums);
    };
    if constexpr (kLags) TakeRound<false>(job, cursor, summed, terms, sums);
#pragma unroll 1
    for (int left = rounds.end - rounds.begin - kLags; left > 0; --left) {
      TakeRound<kLags>(job, cursor, summed, terms, sums);
      if constexpr (!kLags) finish();
    }
    if constexpr (kLags) finish();
  }

  // Leaves the round's factors in `terms`. With kOwes, it first adds those of
  // the round before, whose tile `summed` is at.
  template <bool kOwes>
  void TakeRound(const Job<Config>& job, RoundCursor<Config>& cursor,
                 Ring& summed, Terms& terms, Sums& sums) {
    Ring& ring = pipeline_.tiles;
    ring.AwaitFull();
    if constexpr (kLags) turns_.Await();
    StartScores<0>(terms.scores);
    StartScores<1>(terms.slopes);
    if constexpr (kOwes) StartSums(summed, terms, sums);
    if constexpr (kLags) turns_.Pass();
    AwaitProducts<kOwes + 1>();
    Pin(terms.scores.at);
    const auto await_slopes = [&] {
      Pin(terms.scores.at);
      // The branch in this keeps ptxas from putting the wait before the
      // exponentials; that gains 2% with narrow heads.
      if constexpr (Config::kOwnsKeys) ring.AwaitFull();
      AwaitProducts<kOwes>();
      Pin(terms.slopes.at);
    };
    Differentiate<Config>(p_, {job.first_row + first_row(), cursor.column()},
                          pipeline_.summaries(), sums, terms.scores,
                          terms.slopes, await_slopes);
    if constexpr (kOwes) {
      Pin(terms.slopes.at);
      EndSums(summed, sums);
    }
    sums.Rescale();
    PackFactors<typename Config::Element>(terms.slopes, terms.first);
    if constexpr (Config::kOwnsKeys)
      PackFactors<typename Config::Element>(terms.scores, terms.second);
    cursor.Advance(p_);
    ring.Advance();
  }

  // The warpgroup's own rows times those of the present tile.
  template <int kPair>
  void StartScores(Scores<Config>& scores) const {
    StartDotProducts<PairOf<Config, kPair>>(
        pipeline_.own.address() + kPair * Layout::kSecondOwn, group_,
        pipeline_.tiles.address() + kPair * Layout::kSecondTile, scores);
  }

  static void PinSums(Sums& sums) {
    Pin(sums.first().at);
    if constexpr (Config::kOwnsKeys) Pin(sums.second().at);
  }

  static void StartSums(const Ring& ring, const Terms& terms, Sums& sums) {
    PinSums(sums);
    BeginProducts();
    AddRows<Config>(terms.first, ring.address(), sums.first());
    if constexpr (Config::kOwnsKeys)
      AddRows<Config>(terms.second, ring.address() + Layout::kSecondTile,
                      sums.second());
    CommitProducts();
  }

  static void EndSums(Ring& ring, Sums& sums) {
    AwaitProducts<0>();
    PinSums(sums);
    ring.Release();
  }

  const BackwardLaunch& p_;
  int group_;
  Turns<kGroups> turns_;
  BackwardPipeline<Config> pipeline_;
};

template <class Config>
void BackwardOnHopper(const BackwardHopperLaunch& launch) {
  extern __shared__ __align__(1024) char shared[];
  if (threadIdx.x == 0) BackwardPipeline<Config>(shared).Init();
  __syncthreads();
  AwaitPreviousKernel();
  const int group = Uniform(threadIdx.x / kGroupThreads);
  if (group == Config::kThreads / kGroupThreads) {
    LowerRegisters<Config::kProducerRegisters>();
    if (Uniform(threadIdx.x % kGroupThreads / 32) == 0)
      BackwardProducer<Config>(launch, shared).Run();
  } else {
    RaiseRegisters<Config::kConsumerRegisters>();
    BackwardConsumer<Config>(launch.pass, group, shared).Run();
  }
}

}  // namespace graft::cuda
