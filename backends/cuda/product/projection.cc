#include "graft/backends/cuda/product/projection.h"

#include <algorithm>

#include "graft/backends/cuda/product/projection_text.h"
#include "graft/ir/support/status.h"

namespace graft::cuda {
namespace {

// These were chosen from sweeps of whole decode steps on an H100 and an H200.
constexpr int kMultiprocessorWarps = 16;
// Of weights in a stage, and of the scales that it may have besides.
constexpr int64_t kWarpBytes = 2048;
constexpr int64_t kWarpScaleBytes = 512;
constexpr int64_t kShallowRing = 3;
constexpr int64_t kDeepRing = 4;
// More only make the queues longer for the blocks that are behind.
constexpr int64_t kStagesInFlight = 2;
// Every block stages the rows, so from so many elements on, a multiprocessor
// has one block in place of two.
constexpr int64_t kLongRows = 8192;

// The tiles of projection.cuh, and what a block holds of one at a time.
struct Stage {
  int64_t tile_columns = 0;
  int64_t depth = 0;
  int64_t bytes = 0;
};

Stage StageOfColumns(const TiledProblem& problem, int64_t warps, bool staged) {
  // Rows that are read from the cache for each tile want larger tiles.
  const int64_t columns = staged ? 8 : 16;
  const int64_t size = SizeOf(problem.dtype);
  const int64_t step = warps * 64 / size;
  const int64_t parts =
      CeilDiv(problem.depth * size * columns, warps * kWarpBytes);
  const int64_t depth = CeilDiv(problem.depth, parts * step) * step;
  return {columns, depth, depth * size * columns};
}

Stage StageOfPanels(const TiledProblem& problem, int64_t warps, bool bulk) {
  const int64_t panels =
      std::ranges::max(problem.bundles, {}, &BundleShape::matrices).matrices;
  const auto bytes = [&](int64_t share) {
    return panels * (bulk ? problem.packed->SlabBytes(warps * share)
                          : warps * problem.packed->SlabBytes(share));
  };
  int64_t share = 512;
  while (share > kChunkCodes &&
         (bytes(share) > warps * (kWarpBytes + kWarpScaleBytes) ||
          share * warps >= 2 * problem.depth))
    share /= 2;
  return {panels * kPanelRows, share * warps, bytes(share)};
}

// Chooses the blocks, the ring and the arithmetic of projection.cuh.
class FewRowsKernel {
 public:
  FewRowsKernel(ProjectionText& writer, const TiledProblem& problem,
                const DeviceInfo& gpu)
      : writer_(writer),
        problem_(problem),
        gpu_(gpu),
        staged_(IsStaged(writer.type())),
        bulk_(gpu.sm >= 90),
        resident_(gpu.sm == 90 && staged_ &&
                          problem.rows * problem.depth >= kLongRows
                      ? 1
                      : 2),
        warps_(kMultiprocessorWarps / resident_),
        stage_(problem.packed ? StageOfPanels(problem, warps_, bulk_)
                              : StageOfColumns(problem, warps_, staged_)),
        tiles_(problem.Tiles(stage_.tile_columns)),
        blocks_(std::min(tiles_, int64_t{resident_} * gpu.multiprocessors)),
        row_{problem.depth, 1, SizeOf(problem.dtype)} {
    if (problem.packed) ChooseArithmetic();
  }

  GeneratedKernel Write() {
    const int64_t stages = Stages();
    ConfigText text = writer_.ForTiles(stage_.tile_columns);
    text.AddFunction(writer_.RowsFunction(32 * warps_, row_));
    text.AddTypes({{"Element", problem_.dtype}});
    text.AddIntegers(
        {{"Rows", problem_.rows},
         {"Depth", problem_.depth},
         {"Tiles", tiles_},
         {"TileColumns", stage_.tile_columns},
         {"FirstBlocks", std::min<int64_t>(blocks_, gpu_.multiprocessors)},
         {"Warps", warps_},
         {"StageDepth", stage_.depth},
         {"WarpDepth", stage_.depth / warps_},
         {"Stages", stages},
         {"InFlight", std::min(stages, kStagesInFlight)}});
    if (problem_.packed) {
      text.AddIntegers(
          {{"SlabDepth", use_.slab_depth}, {"RecordBytes", row_.record_bytes}});
      problem_.packed->AddTo(text, use_);
    } else {
      text.AddFlags({{"InBulk", bulk_}});
    }
    const auto [header, function] =
        !problem_.packed ? std::pair("columns", "ProjectColumns")
        : use_.digits    ? std::pair("digits", "ProjectDigits")
                         : std::pair("panels", "ProjectPanels");
    // With room for more blocks, later kernels would start reading too early,
    // and crowd onto the multiprocessors that free up first.
    const double least_share = !bulk_ ? 0 : resident_ == 1 ? 0.5 : 0.375;
    const auto shared_bytes = static_cast<int>(
        std::max<int64_t>(stages * stage_.bytes + StagedBytes(row_),
                          least_share * gpu_.shared_per_multiprocessor));
    return {EntrySource({.header = fmt::format("product/{}", header),
                         .function = fmt::format("{}<Config>", function),
                         .launch = "InstructionParams",
                         .threads = 32 * (warps_ + (bulk_ ? 1 : 0)),
                         .resident = resident_,
                         .shared_bytes = shared_bytes},
                        text),
            blocks_};
  }

 private:
  void ChooseArithmetic() {
    const int64_t share = stage_.depth / warps_;
    const int64_t block = problem_.packed->Block(std::min<int64_t>(share, 128));
    const StagedRow records{
        problem_.depth, block,
        std::max(3 * block + 16, block * SizeOf(problem_.dtype))};
    use_ = {.slab_depth = bulk_ ? stage_.depth : share,
            .most_held = block,
            .digits = bulk_ && problem_.rows <= 2 &&
                      problem_.packed->SuitsDigits(block) &&
                      Fits(kShallowRing, records),
            .bulk = bulk_};
    if (use_.digits) row_ = records;
  }

  int64_t StagedBytes(const StagedRow& row) const {
    return staged_ ? problem_.rows * row.Pitch() : 0;
  }
  int64_t OtherBytes(const StagedRow& row) const {
    return StagedBytes(row) +
           (2 * warps_ * problem_.rows * stage_.tile_columns + 1024) * 4;
  }
  bool Fits(int64_t stages, const StagedRow& row) const {
    const auto bytes =
        static_cast<int>(stages * stage_.bytes + OtherBytes(row));
    return bytes <= gpu_.shared_per_block &&
           gpu_.BlocksSharing(bytes) >= resident_;
  }

  int64_t Stages() const {
    const int64_t streamed =
        CeilDiv(problem_.depth, stage_.depth) * CeilDiv(tiles_, blocks_);
    int64_t stages = kDeepRing;
    while (stages > kShallowRing && !Fits(stages, row_)) --stages;
    return std::min(
        {stages, streamed,
         (gpu_.shared_per_block - OtherBytes(row_)) / stage_.bytes});
  }

  ProjectionText& writer_;
  const TiledProblem& problem_;
  const DeviceInfo& gpu_;
  bool staged_;
  bool bulk_;     // Whether TMA copies the weights.
  int resident_;  // Blocks on a multiprocessor.
  int warps_;     // That multiply.
  Stage stage_;
  int64_t tiles_;
  int64_t blocks_;
  StagedRow row_;
  PackedFormat::Use use_;
};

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
    return FewRowsKernel(writer, problem, gpu).Write();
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
