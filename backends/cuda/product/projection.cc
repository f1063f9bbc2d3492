#include "graft/backends/cuda/product/projection.h"

#include <algorithm>

#include "graft/backends/cuda/product/projection_text.h"
#include "graft/ir/support/status.h"

namespace graft::cuda {
namespace {

// These were chosen from sweeps of whole decode steps on an H100 and an H200.
constexpr int kWarps = 8;
constexpr int kStageBytes = 16 << 10;
constexpr int kScaleBytes = 4 << 10;  // That a stage may have besides.
// A deeper ring pays in a block that streams at least twice as much as it
// holds.
constexpr int64_t kStages = 3;
constexpr int64_t kDeepStages = 4;
// Blocks are made to share a multiprocessor in twos. With more, later kernels
// start reading too early, and crowd onto the multiprocessors that free up
// first.
constexpr int kResident = 2;
constexpr double kSharedShare = 0.375;

// The tiles of projection.cuh, and what a block holds of one at a time.
struct Stage {
  int64_t tile_columns = 0;
  int64_t depth = 0;
  int64_t bytes = 0;
};

Stage StageOfColumns(const TiledProblem& problem, bool staged) {
  // Rows that are read from the cache for each tile want larger tiles.
  const int64_t columns = staged ? 8 : 16;
  const int64_t size = SizeOf(problem.dtype);
  const int64_t step = int64_t{kWarps} * 64 / size;
  const int64_t parts = CeilDiv(problem.depth * size * columns, kStageBytes);
  const int64_t depth = CeilDiv(problem.depth, parts * step) * step;
  return {columns, depth, depth * size * columns};
}

Stage StageOfPanels(const TiledProblem& problem) {
  const int64_t panels =
      std::ranges::max(problem.bundles, {}, &BundleShape::matrices).matrices;
  const auto bytes = [&](int64_t slab) {
    return kWarps * panels * problem.packed->SlabBytes(slab);
  };
  int64_t slab = 512;
  while (slab > kChunkCodes && (bytes(slab) > kStageBytes + kScaleBytes ||
                                slab * kWarps >= 2 * problem.depth))
    slab /= 2;
  return {panels * kPanelRows, slab * kWarps, bytes(slab)};
}

GeneratedKernel ForFewRows(ProjectionText& writer, const TiledProblem& problem,
                           const DeviceInfo& gpu) {
  const bool staged = IsStaged(writer.type());
  const Stage stage =
      problem.packed ? StageOfPanels(problem) : StageOfColumns(problem, staged);
  const int64_t tiles = problem.Tiles(stage.tile_columns);
  const int64_t blocks =
      std::min(tiles, int64_t{kResident} * gpu.multiprocessors);
  const int64_t staged_bytes = staged ? problem.rows * writer.Pitch() : 0;
  const int64_t other_bytes =
      staged_bytes +
      (2 * kWarps * problem.rows * stage.tile_columns + 1024) * 4;
  const int64_t streamed =
      CeilDiv(problem.depth, stage.depth) * CeilDiv(tiles, blocks);
  const bool deep = streamed >= 2 * kDeepStages &&
                    gpu.BlocksSharing(static_cast<int>(
                        kDeepStages * stage.bytes + other_bytes)) >= kResident;
  const int64_t stages =
      std::min({deep ? kDeepStages : kStages, streamed,
                (gpu.shared_per_block - other_bytes) / stage.bytes});
  const auto shared_bytes = static_cast<int>(std::max<int64_t>(
      stages * stage.bytes + staged_bytes,
      gpu.sm >= 90 ? kSharedShare * gpu.shared_per_multiprocessor : 0));
  ConfigText text = writer.ForTiles(stage.tile_columns);
  text.AddFunction(writer.RowsFunction(32 * kWarps));
  text.AddTypes({{"Element", problem.dtype}});
  text.AddIntegers(
      {{"Rows", problem.rows},
       {"Depth", problem.depth},
       {"Tiles", tiles},
       {"TileColumns", stage.tile_columns},
       {"FirstBlocks", std::min<int64_t>(blocks, gpu.multiprocessors)},
       {"Warps", kWarps},
       {"StageDepth", stage.depth},
       {"SlabDepth", stage.depth / kWarps},
       {"Stages", stages},
       {"EarlyStages", gpu.sm >= 90 ? stages : 0}});
  if (problem.packed) problem.packed->AddTo(text, stage.depth / kWarps, 128);
  const KernelSource source = EntrySource(
      {.header = problem.packed ? "product/panels" : "product/columns",
       .function =
           problem.packed ? "ProjectPanels<Config>" : "ProjectColumns<Config>",
       .launch = "InstructionParams",
       .threads = 32 * kWarps,
       .resident = kResident,
       .shared_bytes = shared_bytes},
      text);
  return {source, blocks};
}

}  // namespace

GeneratedKernel GenerateProjection(const Instruction& instruction,
                                   const Program& program,
                                   const DeviceInfo& gpu) {
  ProjectionText writer(instruction, program);
  TiledProblem problem{.dtype = writer.type().dtype,
                       .depth = writer.type().shape.back().offset(),
                       .bundles = writer.bundles(),
                       .packed = writer.Format(),
                       .rows = writer.rows().Bounds(program.symbols).max,
                       .starts_early = true,
                       .aligned_columns = true};
  if (IsStaged(writer.type()) || (!problem.packed && HasFewRows(writer.type())))
    return ForFewRows(writer, problem, gpu);
  problem.aligned_rows = IsInPieces(instruction.inputs[writer.RowsPosition()]);
  const Tiling tiling = Tiling::For(problem, gpu);
  ConfigText text = writer.ForTiles(tiling.columns);
  text.AddFunction(writer.StreamedRows());
  text.AddIntegers({{"ColumnStep", 1}});
  return {
      TiledSource(problem, tiling, text),
      Min(writer.rows(), 1) * (problem.Tiles(tiling.columns) * tiling.splits),
      false};
}

}  // namespace graft::cuda
