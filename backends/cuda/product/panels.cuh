// Packed weights for projection.cuh. A tile is one panel or two, and the rows
// are staged.
#pragma once

#include "graft/backends/cuda/product/projection.cuh"
#include "graft/backends/cuda/product/slab.cuh"

namespace graft::cuda {

// A slab of each panel: of a warp's depth, or in bulk of the block's.
template <class Config>
class PanelStage {
  using Packed = Slab<Config>;

 public:
  static constexpr int kPanels = Config::kTileColumns / kPanelColumns;
  static constexpr int kBytes = kPanels * Packed::kBytes;

  static void Request(const InstructionParams& p, int tile, int part,
                      char* stage) {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel)
      Packed::Request(stage + panel * Packed::kBytes, Panel(p, tile, panel),
                      WarpDepth<Config>(part));
  }

  template <class Copy>
  static void EachRun(const InstructionParams& p, int tile, int part,
                      Copy copy) {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel)
      Packed::EachRun(panel * Packed::kBytes, Panel(p, tile, panel),
                      part * Config::kStageDepth, copy);
  }

  // Visits this warp's blocks of a part, with where each starts in the slabs
  // and in the rows.
  template <class Visit>
  static void EachBlock(int part, Visit visit) {
#pragma unroll
    for (int block = 0; block < Config::kWarpDepth; block += Packed::kBlock) {
      const unsigned first = WarpDepth<Config>(part) + block;
      if (Config::kDepth % Config::kStageDepth == 0 || first < Config::kDepth)
        visit((Config::kInBulk ? WarpDepth<Config>(0) : 0) + block, first);
    }
  }

 private:
  static auto Panel(const InstructionParams& p, int tile, int panel) {
    return [=, &p](int operand) {
      return Config::Column(p, tile, panel * kPanelColumns, operand);
    };
  }
};

// Staged rows need no fetching ahead.
struct StagedSums {
  static constexpr int kUnrolled = 1;
  struct Pieces {};

  template <class Rows>
  static Pieces Fetch(Rows, int) {
    return {};
  }
};

// One warp's sums for a tile.
template <class Config>
class PanelSums : public StagedSums {
  using Element = typename Config::Element;
  using Stage = PanelStage<Config>;
  using Packed = Slab<Config>;
  using Run = Chunk<Element, Packed::kRun>;

 public:
  template <class Rows>
  static void Prepare(Rows) {}

  template <class Rows>
  void Add(const char* stage, Rows rows, int part, Pieces) {
    constexpr bool kWhole = Config::kDepth % Packed::kBlock == 0;
    const auto* row = reinterpret_cast<const Element*>(
        rows(min(int(threadIdx.x % 32 / 4), Config::kRows - 1)));
    Stage::EachBlock(part, [&](unsigned in_slab, unsigned first) {
      Packed::AddBlock(
          stage, in_slab,
          [&](int, int depth) {
            return kWhole || first + depth < Config::kDepth
                       ? Run(row + first + depth)
                       : Run{};
          },
          sums_);
    });
  }

  void Store(float (&to)[Config::kRows][Config::kTileColumns]) const {
#pragma unroll
    for (int i = 0; i < 4 * Stage::kPanels; ++i) {
      const int row = threadIdx.x % 4 * 2 + i % 2;
      if (row < Config::kRows)
        to[row][i / 4 * kPanelColumns + Packed::Column(i % 4 / 2)] =
            sums_[i / 4][0][i % 4];
    }
  }

 private:
  float sums_[Stage::kPanels][1][4] = {};
};

template <class Config>
void ProjectPanels(const InstructionParams& p) {
  Project<Config, PanelStage<Config>, PanelSums<Config>>(p);
}

}  // namespace graft::cuda
