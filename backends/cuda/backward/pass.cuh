// A backward pass for one block, by the products of the flash kernels: on
// tensor cores, in 3xTF32, or on ordinary cores.
#pragma once

#include "graft/backends/cuda/backward/gradients.cuh"
#include "graft/backends/cuda/flash/core_math.cuh"
#include "graft/backends/cuda/flash/tensor_math.cuh"
#include "graft/backends/cuda/flash/tf32_math.cuh"

namespace graft::cuda {

// Starts the copies of `kRows` rows from `token` on, of which `end` is the
// first that does not exist.
template <class Rows, int kRows, class Config>
void RequestRows(const Job<Config>& job, const attention::Strided& tensor,
                 int head, int token, int end, char* to) {
  const auto* first =
      job.template Row<const typename Config::Element>(tensor, head, token);
  Rows::template Load<kRows, Config::kThreads>(
      to, threadIdx.x, end - token, tensor.channel, [&](int row, int down) {
        return first + row * tensor.token + down * tensor.token;
      });
}

// The ring of a job's tiles. Their Summaries follow the last stage.
template <class Config>
class RoundRing {
  using Layout = BackwardLayout<Config>;

 public:
  static constexpr int kBytes =
      Config::kStages * (Layout::kTileBytes + Layout::kSummaryBytes);

  // Requests a tile for every stage.
  RoundRing(const BackwardLaunch& p, const Job<Config>& job, char* ring)
      : p_(p),
        job_(job),
        ring_(ring),
        next_(p, job.rounds.begin),
        left_(job.rounds.end - job.rounds.begin) {
#pragma unroll 1
    for (int stage = 0; stage < Config::kStages; ++stage) Request(stage);
  }

  // Waits for the oldest tile.
  void Acquire() const {
    AwaitCopies<Config::kStages - 1>();
    __syncthreads();
  }
  const char* first() const { return Tile(stage_); }
  const char* second() const { return Tile(stage_) + Layout::kSecondTile; }
  const Summaries* summaries() const {
    return reinterpret_cast<const Summaries*>(SummariesAt(stage_));
  }

  // Hands the oldest tile's stage to the next tile.
  void Release() {
    __syncthreads();
    Request(stage_);
    stage_ = stage_ + 1 == Config::kStages ? 0 : stage_ + 1;
  }

 private:
  char* Tile(int stage) const { return ring_ + stage * Layout::kTileBytes; }
  char* SummariesAt(int stage) const {
    return Tile(Config::kStages) + stage * Layout::kSummaryBytes;
  }

  void Request(int stage) {
    if (left_-- > 0) {
      const int head = next_.Head(p_, job_);
      RequestRows<StreamedRows<Config, 0>, Config::kTileKeys>(
          job_, p_.streamed[0], head, next_.column(), p_.columns, Tile(stage));
      RequestRows<StreamedRows<Config, 1>, Config::kTileKeys>(
          job_, p_.streamed[1], head, next_.column(), p_.columns,
          Tile(stage) + Layout::kSecondTile);
      static_assert(Layout::kSummaryBytes <= 16 * Config::kThreads);
      if (const int byte = 16 * threadIdx.x;
          Config::kOwnsKeys && byte < Layout::kSummaryBytes) {
        const Summaries* from = job_.SummariesOf(p_, head, next_.column());
        CopyChunk<16>(SummariesAt(stage), byte,
                      reinterpret_cast<const char*>(from) + byte, true);
      }
      next_.Advance(p_);
    }
    CommitCopies();
  }

  const BackwardLaunch& p_;
  const Job<Config>& job_;
  char* ring_;
  RoundCursor<Config> next_;
  int left_;
  int stage_ = 0;
};

// For the product of a warp's rows of dO with the same rows of the output.
template <class Config>
struct OutputPair : PairOf<Config, 1> {
  static constexpr int kTileKeys = Config::kWarpRows;
  static constexpr int kCacheCopyBytes = Config::kForwardCopyBytes;
};

// The outputs pass through `room` before the ring needs it.
template <class Config>
void FindMeans(const BackwardLaunch& p, const Job<Config>& job, int first_row,
               const char* gradients, char* room, QuerySums<Config>& sums) {
  using Pair = OutputPair<Config>;
  RequestRows<KeyRows<Pair>, Config::kBlockRows>(job, p.output, job.head,
                                                 job.first_row, p.rows, room);
  CommitCopies();
  AwaitCopies<0>();
  __syncthreads();
  Scores<Pair> products;
  typename Config::template Math<Pair>(gradients).Score(
      room + first_row * KeyRows<Pair>::kPitch, products);
  sums.TakeMeans(products, 0);
  __syncthreads();
}

template <class Config>
void BackwardPass(const BackwardLaunch& p) {
  extern __shared__ __align__(128) char shared[];
  using Layout = BackwardLayout<Config>;
  static_assert(Layout::kOwnBytes + RoundRing<Config>::kBytes <=
                Config::kSharedBytes);
  const auto job = Job<Config>::Find(p, blockIdx.x);
  AwaitPreviousKernel();
  RequestRows<OwnRows<Config, 0>, Config::kBlockRows>(
      job, p.own[0], job.head, job.first_row, p.rows, shared);
  RequestRows<OwnRows<Config, 1>, Config::kBlockRows>(
      job, p.own[1], job.head, job.first_row, p.rows,
      shared + Layout::kSecondOwn);
  CommitCopies();
  const int first_row = threadIdx.x / 32 * Config::kWarpRows;
  const char* own_first = shared + first_row * OwnRows<Config, 0>::kPitch;
  const char* own_second =
      shared + Layout::kSecondOwn + first_row * OwnRows<Config, 1>::kPitch;
  SumsOf<Config> sums;
  if constexpr (!Config::kOwnsKeys)
    FindMeans(p, job, first_row, own_second, shared + Layout::kOwnBytes, sums);
  RoundRing<Config> ring(p, job, shared + Layout::kOwnBytes);
  AwaitCopies<Config::kStages>();
  __syncthreads();

  const typename Config::template Math<PairOf<Config, 0>> first(own_first);
  const typename Config::template Math<PairOf<Config, 1>> second(own_second);
  const Rounds seen = job.SeenBy(p, first_row, Config::kWarpRows);
  RoundCursor<Config> cursor(p, job.rounds.begin);
#pragma unroll 1
  for (int round = job.rounds.begin; round < job.rounds.end; ++round) {
    ring.Acquire();
    if (round >= seen.begin && round < seen.end) {
      Scores<Config> scores;
      Scores<Config> slopes;
      first.Score(ring.first(), scores);
      const TileCorner corner{
          job.first_row + first_row, cursor.column(), job.batch,
          Config::kOwnsKeys ? cursor.Head(p, job) : job.head};
      Differentiate<Config>(p, corner, ring.summaries(), sums, scores, slopes,
                            [&] { second.Score(ring.second(), slopes); });
      sums.Rescale();
      if constexpr (Config::kOwnsKeys)
        second.Accumulate(scores, ring.second(), sums.second());
      first.Accumulate(slopes, ring.first(), sums.first());
    }
    cursor.Advance(p);
    ring.Release();
  }
  sums.Finish(p, job, first_row);
}

}  // namespace graft::cuda
