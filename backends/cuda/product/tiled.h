// Lays a product out in the tiles of tiled.cuh.
#pragma once

#include "graft/backends/cuda/product/packed_format.h"

namespace graft::cuda {

// The columns of each matrix of a bundle, which share its tiles.
struct BundleShape {
  int64_t columns = 0;
  int64_t matrices = 1;

  int64_t Tiles(int64_t tile_columns) const {
    return CeilDiv(columns, tile_columns / matrices);
  }
};

struct TiledProblem {
  DType dtype = DType::kBF16;  // Of the rows.
  int64_t depth = 0;
  std::vector<BundleShape> bundles;
  std::optional<PackedFormat> packed;
  int64_t rows = 0;  // The most in a group.
  // A template of row_groups.cuh, and how many groups it usually has.
  std::string grouping = "RowsInOrder";
  int64_t groups = 1;
  // Weights are fetched before the previous kernel ends. So there is one group
  // of one matrix, or what chooses the matrices was written long before.
  bool starts_early = false;
  bool reads_once = true;      // No two groups share weights.
  bool computes_rows = false;  // Each block, by Config::RowElement.
  bool aligned_rows = false;
  bool aligned_columns = false;

  int64_t Tiles(int64_t tile_columns) const;
  bool MayUseWarpgroups(const DeviceInfo& gpu) const;
};

struct Tiling {
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t splits = 1;  // Of the depth, among the blocks of a cluster.
  int64_t warps = 0;
  int64_t resident = 0;     // Blocks on a multiprocessor.
  int64_t warps_along = 1;  // Of the depth.
  int64_t slab_depth = 0;   // A warp's share of a stage.
  int64_t stages = 0;
  bool warpgroups = false;  // They multiply, not single warps.

  static Tiling For(const TiledProblem& problem, const DeviceInfo& gpu);
};

// Whether the last axis of the view lies in aligned pieces.
bool IsInPieces(const View& view);

// A member of Config that gives `value`, which `writer` has just written.
std::string Accessor(InstructionWriter& writer, std::string_view signature,
                     const Dim& rows, const std::string& value);

// Config::Column, which gives this address.
std::string ColumnAccessor(InstructionWriter& writer,
                           const std::string& address);

// Config::Finish stores the element that `multiply()` gives, if it is `own`.
inline constexpr std::string_view kFinishHead =
    "  template <class Multiply> static void Finish(const InstructionParams& "
    "p, "
    "int tile, int row, int column, bool own, Multiply multiply) {\n";

// Config::Row, RowStep and RowCount, for an input [..., depth].
std::string RowFunctions(InstructionWriter& writer, size_t input);

// `text` has those, and Column, Finish and, of plain weights, kColumnStep.
KernelSource TiledSource(const TiledProblem& problem, const Tiling& tiling,
                         ConfigText text);

}  // namespace graft::cuda
