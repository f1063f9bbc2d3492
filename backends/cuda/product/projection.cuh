// Up to eight rows times weights, at the speed at which the weights can be
// read. Config is written by projection.cc.
//
// The blocks take tiles of the weights in turn, so that memory is read nearly
// in order, and the warps of a block share out the depth of each. A `Ring`
// holds the weights on their way to a warp, and `Sums` multiplies them.
#pragma once

#include "graft/backends/cuda/codegen/generated.cuh"

namespace graft::cuda {

// Keeps memory busy while a previous kernel that reads little is running. Only
// the first blocks have room beside it. Each waits for one round of lines
// before it asks for the next, so that kernel's own reads meet no long queue.
template <class Config>
void ReadAhead(const InstructionParams& p) {
  constexpr int kLine = 128;
  constexpr int kLines = 64;  // Of each run, for a block and a round.
  if (p.ahead_bytes == 0 || blockIdx.x >= Config::kFirstBlocks) return;
  AwaitCopies<0>();
  if (threadIdx.x >= 2 * kLines) return;
  const auto* run = static_cast<const char*>(p.ahead[threadIdx.x / kLines]);
#pragma unroll 1
  for (int byte = (blockIdx.x * kLines + threadIdx.x % kLines) * kLine;
       byte < p.ahead_bytes; byte += Config::kFirstBlocks * kLines * kLine)
    PrefetchAndWait(run + byte);
}

// The weights on their way to one warp. A stage is one of a tile's parts.
template <class Config, int kStageBytes, int kTileParts>
class WarpRing {
 public:
  static constexpr int kBytes = Config::kWarps * Config::kStages * kStageBytes;
  static constexpr int kParts = kTileParts;

  WarpRing(const InstructionParams& p, char* shared)
      : p_(p),
        ring_(shared + threadIdx.x / 32 * Config::kStages * kStageBytes) {}

  void AwaitOldest() const {
    AwaitCopies<Config::kStages - 1>();
    __syncwarp();
  }

 protected:
  // Has `fill(tile, part)` fill the oldest stage, and moves on to the next.
  template <class Fill>
  void Refill(Fill fill) {
    if (tile_ < Config::kTiles) {
      fill(tile_, part_);
      if (++part_ == kParts) {
        part_ = 0;
        tile_ += gridDim.x;
      }
    }
    CommitCopies();
    stage_ = stage_ + 1 == Config::kStages ? 0 : stage_ + 1;
  }
  int oldest_offset() const { return stage_ * kStageBytes; }

  const InstructionParams& p_;
  char* ring_;

 private:
  int tile_ = blockIdx.x;
  int part_ = 0;
  int stage_ = 0;
};

template <class Config, class Ring, class Sums>
void Project(const InstructionParams& p) {
  extern __shared__ __align__(128) char shared[];
  __shared__ float of_warp[2][Config::kWarps][Config::kRows]
                          [Config::kTileColumns];
  constexpr int kParts = Ring::kParts;
  char* staged = shared + Ring::kBytes;

  // Weights never change, so they can be read while earlier kernels run. A
  // stage at a time keeps memory busy without delaying those kernels' own
  // reads.
  LetNextKernelStart();
  Ring ring(p, shared);
#pragma unroll 1
  for (int stage = 0; stage < Config::kEarlyStages; ++stage) {
    AwaitCopies<0>();
    ring.Request();
  }
  ReadAhead<Config>(p);
  const auto rows = Config::Rows(p, staged, [&] {
    AwaitPreviousKernel();
#pragma unroll 1
    for (int stage = Config::kEarlyStages; stage < Config::kStages; ++stage)
      ring.Request();
  });

  auto next = Sums::Fetch(rows, 0);
  const int row = threadIdx.x / Config::kTileColumns;
  const int column = threadIdx.x % Config::kTileColumns;
#pragma unroll 1
  for (int tile = blockIdx.x, turn = 0; tile < Config::kTiles;
       tile += gridDim.x, turn ^= 1) {
    // Gives the sums of this thread's column, and of that half a tile on.
    const auto multiply = [&] {
      Sums sums;
#pragma unroll 2
      for (int part = 0; part < kParts; ++part) {
        const auto pieces = next;
        next = Sums::Fetch(rows, part + 1 < kParts ? part + 1 : 0);
        ring.AwaitOldest();
        sums.Add(ring, rows, part, pieces);
        __syncwarp();
        ring.Request();
      }
      sums.Store(of_warp[turn][threadIdx.x / 32]);
      __syncthreads();
      float2 totals = {};
#pragma unroll
      for (int warp = 0; row < Config::kRows && warp < Config::kWarps; ++warp) {
        totals.x += of_warp[turn][warp][row][column];
        totals.y += of_warp[turn][warp][row][column ^ Config::kTileColumns / 2];
      }
      return totals;
    };
    Config::Finish(p, tile, min(row, Config::kRows - 1), column,
                   row < Config::kRows, multiply);
  }
}

}  // namespace graft::cuda
