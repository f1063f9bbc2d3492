// Up to eight rows times weights, at the speed at which the weights can be
// read. Config is written by projection.cc.
//
// The blocks take tiles of the weights in turn, so that memory is read nearly
// in order, and the warps of a block share out the depth of each. `Sums`
// multiplies a warp's share of each stage.
#pragma once

#include "graft/backends/cuda/product/rings.cuh"

namespace graft::cuda {

// Where this warp's share of a part starts.
template <class Config>
unsigned WarpDepth(int part) {
  return part * Config::kStageDepth + threadIdx.x / 32 * Config::kWarpDepth;
}

// A barrier for the warps that multiply.
template <class Config>
void SyncWarps() {
  SyncThreadsOf<32 * Config::kWarps>(15);
}

template <class Config, class Stage, class Sums>
void Project(const InstructionParams& p) {
  extern __shared__ __align__(128) char shared[];
  __shared__ float of_warp[2][Config::kWarps][Config::kRows]
                          [Config::kTileColumns];
  constexpr int kParts = kTileParts<Config>;

  LetNextKernelStart();
  Ring<Config, Stage> ring(p, shared);
  if (!ring.Start()) return;
  __builtin_assume(threadIdx.x < 32 * Config::kWarps);
  const auto rows = Config::Rows(p, shared + ring.kBytes);
  SyncWarps<Config>();
  ring.Hurry();
  Sums::Prepare(rows);

  auto next = Sums::Fetch(rows, 0);
  const int row = threadIdx.x / Config::kTileColumns;
  const int column = threadIdx.x % Config::kTileColumns;
#pragma unroll 1
  for (int tile = blockIdx.x, turn = 0; tile < Config::kTiles;
       tile += gridDim.x, turn ^= 1) {
    // Gives the sums of this thread's column, and of that half a tile on.
    const auto multiply = [&] {
      Sums sums;
#pragma unroll Sums::kUnrolled
      for (int part = 0; part < kParts; ++part) {
        const auto pieces = next;
        next = Sums::Fetch(rows, part + 1 < kParts ? part + 1 : 0);
        sums.Add(ring.AwaitOldest(), rows, part, pieces);
        ring.Release();
      }
      sums.Store(of_warp[turn][threadIdx.x / 32]);
      SyncWarps<Config>();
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
