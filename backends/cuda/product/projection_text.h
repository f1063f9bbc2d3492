// The functions of Config that a projection's region gives.
#pragma once

#include "graft/backends/cuda/product/tiled.h"

namespace graft::cuda {

// A row in shared memory. Each block of its elements starts a record.
struct StagedRow {
  int64_t depth = 0;
  int64_t block = 0;
  int64_t record_bytes = 0;

  // Two rows that a quarter of a warp reads must not share banks.
  int64_t Pitch() const {
    return CeilDiv(CeilDiv(depth, block) * record_bytes, 128) * 128 + 64;
  }
};

class ProjectionText {
 public:
  ProjectionText(const Instruction& instruction, const Program& program);

  // Of the rows, and of each bundle.
  const Type& type() const { return type_; }
  const Dim& rows() const { return rows_; }
  const std::vector<BundleShape>& bundles() const { return bundles_; }
  std::optional<PackedFormat> Format() const;
  // Among the inputs, if the rows are one.
  size_t RowsPosition() const { return fused_.PositionOf(input_); }

  // Config::Column and Config::Finish.
  ConfigText ForTiles(int64_t tile_columns);
  // Config::Rows, for so many of a block's threads. It waits for the previous
  // kernel, and returns a way to find each row once they have all met.
  std::string RowsFunction(int block_threads, const StagedRow& staged);
  // What tiled.cuh has in its place.
  std::string StreamedRows() { return RowFunctions(writer_, RowsPosition()); }

 private:
  const Node& Product(const Bundle& bundle, size_t i) const {
    return fused_.region.nodes[bundle.products[i]];
  }
  // A tile has this many columns of each of the bundle's weights.
  int64_t PerTile(size_t bundle) const {
    return tile_columns_ / bundles_[bundle].matrices;
  }
  Coordinates RowOf(Value value);
  Coordinates At(Value value, std::string column);
  std::string ColumnIn(size_t bundle) const;
  std::string NearestColumn(size_t bundle) const;
  std::string ColumnFunction();
  std::string FinishFunction();

  const Program& program_;
  const FusedRegion& fused_;
  InstructionWriter writer_;
  Value input_;
  Type type_;
  int64_t depth_;
  Dim rows_;
  std::vector<BundleShape> bundles_;
  int64_t tile_columns_ = 0;
  std::vector<int64_t> first_tiles_;  // Of each bundle, then their count.
};

}  // namespace graft::cuda
