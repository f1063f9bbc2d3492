// What the warpgroups that multiply have in common.
#pragma once

#include "graft/backends/cuda/tile/fragment.cuh"
#include "graft/backends/cuda/tile/hopper_ptx.cuh"

namespace graft::cuda {

// The warpgroups start their products in a fixed round, so that one multiplies
// while the others exponentiate. It takes the named barriers 1 to kGroups.
template <int kGroups>
class Turns {
 public:
  explicit Turns(int group) : group_(group) {}

  void Open() const {
    if (group_ == kGroups - 1) Pass();
  }
  void Await() const { SyncThreadsOf<2 * kGroupThreads>(1 + group_); }
  void Pass() const {
    SignalThreadsOf<2 * kGroupThreads>(group_ + 1 == kGroups ? 1 : 2 + group_);
  }
  void Close() const {
    if (group_ == 0) Await();
  }

 private:
  int group_;
};

// Starts and commits the products of a warpgroup's 64 of the block's rows with
// the rows of a tile. The first `kLeading` channels of those are in `leading`.
template <class Config, int kLeading = 0>
void StartDotProducts(unsigned rows, int group, unsigned tile,
                      Scores<Config>& scores, unsigned leading = 0) {
  Pin(scores.at);
  BeginProducts();
#pragma unroll
  for (int slice = 0; 16 * slice < Config::kHeadDim; ++slice) {
    const auto within = [&](int at, int panel_rows) {
      return at / 4 * panel_rows * 128 + at % 4 * 32;
    };
    const int own = slice - kLeading / 16;
    Config::MultiplyKeys(
        scores.at,
        DescribeOperand(rows + group * 64 * 128 +
                        within(slice, Config::kBlockRows)),
        DescribeOperand(own < 0 ? leading + within(slice, Config::kTileKeys)
                                : tile + within(own, Config::kTileKeys)),
        slice > 0);
  }
  CommitProducts();
}

// Rounds a tile of scores into the left factors of AddRows.
template <class Half, class Tile, int kDepthSlices>
void PackFactors(const Tile& scores, uint4 (&factors)[kDepthSlices]) {
#pragma unroll
  for (int slice = 0; slice < kDepthSlices; ++slice) {
    factors[slice] = scores.template Operand<Half>(0, slice);
    Pin(factors[slice]);
  }
}

// Issues sums += factors * the rows of a tile, or sums = that unless `adds`.
template <class Config, int kDepthSlices, class Sums>
void AddRows(const uint4 (&factors)[kDepthSlices], unsigned tile, Sums& sums,
             bool adds = true) {
#pragma unroll
  for (int slice = 0; slice < kDepthSlices; ++slice) {
    Config::MultiplyValues(
        sums.at, factors[slice],
        DescribeOperand(tile + slice * 16 * 128, kDepthSlices * 16 * 128),
        adds || slice > 0);
  }
}

}  // namespace graft::cuda
