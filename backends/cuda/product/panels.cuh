// Packed weights for projection.cuh. A tile is one panel or two, and the rows
// are staged.
#pragma once

#include "graft/backends/cuda/product/projection.cuh"
#include "graft/backends/cuda/product/slab.cuh"

namespace graft::cuda {

template <class Config>
class PanelRing
    : public WarpRing<
          Config, Config::kTileColumns / kPanelColumns * Slab<Config>::kBytes,
          (Config::kDepth + Config::kStageDepth - 1) / Config::kStageDepth> {
 public:
  static constexpr int kPanels = Config::kTileColumns / kPanelColumns;

  using PanelRing::WarpRing::WarpRing;

  // Where this warp's slabs of a part start.
  static int Depth(int part) {
    return part * Config::kStageDepth + threadIdx.x / 32 * Config::kSlabDepth;
  }

  void Request() {
    this->Refill([&](int tile, int part) {
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        Slab<Config>::Request(
            Oldest() + panel * Slab<Config>::kBytes,
            [&](int operand) {
              return Config::Column(this->p_, tile, panel * kPanelColumns,
                                    operand);
            },
            Depth(part));
      }
    });
  }

  char* Oldest() const { return this->ring_ + this->oldest_offset(); }
};

// One warp's sums for a tile.
template <class Config>
class PanelSums {
  using Element = typename Config::Element;
  using Ring = PanelRing<Config>;
  using Run = Chunk<Element, Slab<Config>::kRun>;

 public:
  // Staged rows need no fetching ahead.
  struct Pieces {};
  template <class Rows>
  static Pieces Fetch(Rows, int) {
    return {};
  }

  template <class Rows>
  void Add(const Ring& ring, Rows rows, int part, Pieces) {
    constexpr bool kWhole = Config::kDepth % Config::kSlabDepth == 0;
    const int first = Ring::Depth(part);
    if (Config::kDepth % Config::kStageDepth != 0 && first >= Config::kDepth)
      return;
    const auto* row = reinterpret_cast<const Element*>(
        rows(min(int(threadIdx.x % 32 / 4), Config::kRows - 1)));
    Slab<Config>::Multiply(
        ring.Oldest(),
        [&](int, int depth) {
          return kWhole || first + depth < Config::kDepth
                     ? Run(row + first + depth)
                     : Run{};
        },
        sums_);
  }

  void Store(float (&to)[Config::kRows][Config::kTileColumns]) const {
#pragma unroll
    for (int i = 0; i < 4 * Ring::kPanels; ++i) {
      const int row = threadIdx.x % 4 * 2 + i % 2;
      if (row < Config::kRows)
        to[row][i / 4 * kPanelColumns + Slab<Config>::Column(i % 4 / 2)] =
            sums_[i / 4][0][i % 4];
    }
  }

 private:
  float sums_[Ring::kPanels][1][4] = {};
};

template <class Config>
void ProjectPanels(const InstructionParams& p) {
  Project<Config, PanelRing<Config>, PanelSums<Config>>(p);
}

}  // namespace graft::cuda
