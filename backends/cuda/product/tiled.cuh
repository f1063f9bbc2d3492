// Groups of up to 128 rows times weights, where the rows too are streamed.
// Config is written by tiled.cc.
//
// A job is a group of rows and a tile of columns. If there are too few for the
// GPU, the blocks of a cluster split each job's depth, and then its rows.
#pragma once

#include "graft/backends/cuda/product/row_groups.cuh"
#include "graft/backends/cuda/product/tile_operands.cuh"

namespace graft::cuda {

// Whether a block can find its group as it starts. Otherwise there is one, and
// its count comes after the wait.
template <class Config, class Groups>
inline constexpr bool kKnowsGroups =
    !Config::kStartsEarly || !Groups::kOneMatrix;

template <class Config, class Groups, class Weights>
class TiledJob {
  using Place = WarpPlace<Config>;
  using Rows = RowLines<Config>;
  using Sum = typename Config::Sum;
  static constexpr int kStages = Config::kStages;
  static constexpr int kStageBytes = Config::kStageBytes;
  static_assert(Rows::kBytes + Weights::kBytes <= kStageBytes);
  static_assert(kStageBytes % 1024 == 0, "the period of the swizzle");
  static constexpr int kParts =
      (Config::kDepth + Config::kStageDepth - 1) / Config::kStageDepth;
  // Of the sums, which take the ring's place.
  static constexpr int kPitch = Config::kTileColumns + 4;
  static constexpr int kRowsAtOnce = 32 * Config::kWarps / Config::kTileColumns;
  static constexpr int kRoundRows = kRowsAtOnce * Config::kSplits;
  static constexpr int kRounds = (Config::kRows + kRoundRows - 1) / kRoundRows;
  // The epilogue's loads for this many rounds are in flight together.
  static constexpr int kBatch = kRounds < 8 ? kRounds : 8;

 public:
  TiledJob(const InstructionParams& p, char* shared, int tile)
      : p_(p), shared_(shared), tile_(tile) {}

  void Run(int group) {
    typename Place::Sums sums = {};
    if (!Multiply(group, sums)) return;
    __syncthreads();
    Store(sums);
#pragma unroll 1
    for (int round = 0; round * kRoundRows < group_.count; round += kBatch)
      Finish<kBatch>(round, round == 0);
    // Its sums must outlast the reads of the others.
    if constexpr (Config::kSplits > 1) SyncCluster();
  }

 private:
  // Of a column, and of that half a tile on.
  struct SumPair {
    Sum x;
    Sum y;
  };

  static int Split() { return blockIdx.x % Config::kSplits; }
  static int FirstPart(int split) { return split * kParts / Config::kSplits; }

  static void Meet() {
    if constexpr (Config::kSplits > 1) {
      SyncCluster();
    } else {
      __syncthreads();
    }
  }

  // False if the group is empty.
  bool Multiply(int group, typename Place::Sums& sums) {
    const int first = FirstPart(Split());
    const int parts = FirstPart(Split() + 1) - first;
    const auto depth = [&](int part) {
      return (first + part) * Config::kStageDepth;
    };
    if (kKnowsGroups<Config, Groups>) group_ = Groups::At(p_, group);
    const Weights weights(p_, tile_, Groups::kOneMatrix ? 0 : group_.matrix);
#pragma unroll 1
    for (int part = 0; part < min(parts, kStages - 1); ++part)
      weights.Request(Stage(part) + Rows::kBytes, depth(part));
    if (Config::kStartsEarly) AwaitPreviousKernelAlone();
    if (!kKnowsGroups<Config, Groups>) group_ = Groups::At(p_, 0);
    if (group_.count <= 0) {
      CommitCopies();
      AwaitCopies<0>();
      return false;
    }
    const auto rows = OwnRows();
    rows.Start(shared_, depth(0), parts);
#pragma unroll 1
    for (int part = 0, oldest = 0, free = kStages - 1; part < parts; ++part) {
      AwaitCopies<kStages - 2>();
      if constexpr (Config::kWarpgroups) ShowToAsyncUnits();
      __syncthreads();
      if (const int next = part + kStages - 1; next < parts) {
        weights.Request(Stage(free) + Rows::kBytes, depth(next));
        rows.Request(Stage(free), depth(next));
      }
      CommitCopies();
      Weights::Multiply(Stage(oldest) + Rows::kBytes, Stage(oldest), sums);
      free = oldest;
      oldest = oldest + 1 == kStages ? 0 : oldest + 1;
    }
    return true;
  }

  int RowAt(int line) const { return Groups::Row(p_, group_.first + line); }

  auto OwnRows() const {
    if constexpr (Config::kComputesRows) {
      const auto element = [this](int line, int depth) {
        return Config::RowElement(p_, RowAt(line), depth);
      };
      return ComputedLines<Config, decltype(element)>(element, group_.count);
    } else {
      return Rows([&](int line) { return Config::Row(p_, RowAt(line)); },
                  group_.count, Config::RowStep(p_));
    }
  }

  char* Stage(int stage) const { return shared_ + stage * kStageBytes; }

  Sum* SumAt(int along, int row, int column) const {
    return reinterpret_cast<Sum*>(shared_) +
           (along * Config::kRows + row) * kPitch + column;
  }

  void Store(const typename Place::Sums& sums) const {
#pragma unroll
    for (int panel = 0; panel < Place::kPanels; ++panel) {
#pragma unroll
      for (int i = 0; i < Config::kRows / 2; ++i)
        *SumAt(Place::Along(), i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2,
               Place::FirstColumn(panel) + Weights::Column(i % 4 / 2)) =
            sums[panel][i / 4][i % 4];
    }
  }

  Sum Total(int row, int column) const {
    Sum total = 0;
#pragma unroll
    for (int split = 0; split < Config::kSplits; ++split) {
      const Sum* sums = SumAt(0, row, column);
      if constexpr (Config::kSplits > 1) sums = InBlockOfCluster(sums, split);
#pragma unroll
      for (int along = 0; along < Config::kWarpsAlong; ++along)
        total += sums[along * Config::kRows * kPitch];
    }
    return total;
  }

  // The calls nest, so that all their loads come before the first store.
  template <int kLeft>
  void Finish(int round, bool meets) const {
    if constexpr (kLeft > 0) {
      const int row = round * kRoundRows + Split() * kRowsAtOnce +
                      threadIdx.x / Config::kTileColumns;
      const int nearest = min(row, group_.count - 1);
      const int column = threadIdx.x % Config::kTileColumns;
      Config::Finish(
          p_, tile_, RowAt(nearest), column, row < group_.count, [&] {
            Finish<kLeft - 1>(round + 1, meets);
            return SumPair{Total(nearest, column),
                           Total(nearest, column ^ Config::kTileColumns / 2)};
          });
    } else if (meets) {
      Meet();
    }
  }

  const InstructionParams& p_;
  char* shared_;
  int tile_;
  RowGroup group_;
};

template <class Config, class Groups, class Weights>
void MultiplyTiles(const InstructionParams& p) {
  extern __shared__ __align__(1024) char ring[];
  // In this order, so that later kernels may at once read the indices of
  // experts that this one reads.
  if (!Config::kStartsEarly) AwaitPreviousKernelAlone();
  LetNextKernelStart();
  const int job = blockIdx.x / Config::kSplits;
  if (!kKnowsGroups<Config, Groups> ||
      job / Config::kTiles < Groups::Count(p)) {
    TiledJob<Config, Groups, Weights>(p, ring, job % Config::kTiles)
        .Run(job / Config::kTiles);
  } else if (Config::kStartsEarly) {
    AwaitPreviousKernelAlone();
  }
}

}  // namespace graft::cuda
