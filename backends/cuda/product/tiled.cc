#include "graft/backends/cuda/product/tiled.h"

#include <algorithm>
#include <bit>

#include "graft/backends/cuda/codegen/warpgroup_text.h"
#include "graft/ir/support/status.h"

namespace graft::cuda {
namespace {

// These were chosen from sweeps of whole decode steps on an H100 and an H200.
constexpr int64_t kResidentWarps = 16;
constexpr int64_t kMostSplits = 8;
constexpr int64_t kLeastSplitDepth = 256;
// A cluster lies in one part of the GPU, so those of more than two blocks reach
// only this share of it.
constexpr double kClusteredShare = 0.8;
constexpr int64_t kFewestStages = 3;
constexpr int64_t kMostStages = 8;
// Packed weights cost more to put in order for warpgroups than fewer rows save.
constexpr int64_t kFewestRowsForWarpgroups = 24;

int64_t PanelsOfWarp(const Tiling& tiling) {
  return tiling.columns / kPanelRows * tiling.warps_along / tiling.warps;
}

int64_t StageBytes(const TiledProblem& problem, const Tiling& tiling) {
  const int64_t line =
      tiling.warps_along * tiling.slab_depth * SizeOf(problem.dtype);
  if (!problem.packed) return (tiling.rows + tiling.columns) * line;
  const int64_t slabs = tiling.warps * PanelsOfWarp(tiling);
  return tiling.rows * line +
         slabs * problem.packed->SlabBytes(tiling.slab_depth);
}

class Tiler {
 public:
  Tiler(const TiledProblem& problem, const DeviceInfo& gpu,
        int64_t more_resident)
      : problem_(problem), gpu_(gpu), more_resident_(more_resident) {}

  Tiling Run() const {
    Tiling tiling = WithColumns(Columns());
    tiling.splits =
        std::clamp<int64_t>(blocks_ / Jobs(tiling.columns), 1, most_splits_);
    if (tiling.splits > 2) {
      const auto clustered =
          static_cast<int64_t>(kClusteredShare * static_cast<double>(blocks_));
      tiling.splits = std::clamp<int64_t>(clustered / Jobs(tiling.columns), 2,
                                          tiling.splits);
    }
    const auto parts = [&] {
      return CeilDiv(problem_.depth, tiling.warps_along * tiling.slab_depth);
    };
    const int64_t thinnest =
        std::exchange(tiling.slab_depth, DeepestSlab(tiling));
    while (tiling.slab_depth > thinnest &&
           (kFewestStages * StageBytes(problem_, tiling) > shared_bytes_ ||
            parts() < kFewestStages * tiling.splits))
      tiling.slab_depth /= 2;
    tiling.splits = std::min(tiling.splits, parts());
    tiling.stages = std::clamp<int64_t>(
        std::min(shared_bytes_ / StageBytes(problem_, tiling),
                 CeilDiv(parts(), tiling.splits) + 1),
        2, kMostStages);
    return tiling;
  }

 private:
  int64_t Jobs(int64_t columns) const {
    return problem_.groups * problem_.Tiles(columns);
  }

  // With the thinnest stages.
  Tiling WithColumns(int64_t columns) const {
    Tiling tiling{.rows = rows_,
                  .columns = columns,
                  .warps = warps_,
                  .resident = resident_};
    tiling.warpgroups = problem_.MayUseWarpgroups(gpu_) && columns >= 64 &&
                        (!problem_.packed || rows_ >= kFewestRowsForWarpgroups);
    // Two panels share the reading of the rows.
    const bool pairs = problem_.packed && !tiling.warpgroups &&
                       columns > kPanelRows && rows_ <= 32;
    tiling.warps_along = warps_ * (pairs ? 2 : 1) * kPanelRows / columns;
    tiling.slab_depth = std::max<int64_t>(
        kChunkCodes, 128 / SizeOf(problem_.dtype) / tiling.warps_along);
    return tiling;
  }

  // A thread copies at most a piece of each line. For warpgroups it holds its
  // share of a packed slab, beside the sums.
  int64_t DeepestSlab(const Tiling& tiling) const {
    const int64_t held = rows_ > 64 ? 64 : 128;
    return std::min(
        32 * warps_ * kPieceBytes / SizeOf(problem_.dtype) / tiling.warps_along,
        problem_.packed && tiling.warpgroups ? held : 256);
  }

  // A tile reads about twice as many bytes of weights as of rows, unless the
  // GPU would then not be full, or be more than full.
  int64_t Columns() const {
    const int64_t widest = warps_ * kPanelRows;
    int64_t least =
        kPanelRows *
        std::ranges::max(problem_.bundles, {}, &BundleShape::matrices).matrices;
    while (least < widest &&
           2 * StageBytes(problem_, WithColumns(least)) > shared_bytes_)
      least *= 2;
    const uint64_t wanted = problem_.rows * (problem_.packed ? 8 : 2);
    int64_t columns =
        std::clamp(static_cast<int64_t>(std::bit_ceil(wanted)), least, widest);
    while (columns < widest && Jobs(columns) > blocks_) columns *= 2;
    while (columns > least && 2 * Jobs(columns) * most_splits_ <= blocks_)
      columns /= 2;
    return columns;
  }

  const TiledProblem& problem_;
  const DeviceInfo& gpu_;
  int64_t more_resident_;
  int64_t rows_ = CeilDiv(problem_.rows, 8) * 8;
  // Tiles of 64 plain columns fill the GPU with smaller clusters if each block
  // has a multiprocessor.
  int64_t warps_ = !problem_.packed && problem_.starts_early && gpu_.sm >= 90 &&
                           Range{24, 32}.Contains(rows_)
                       ? kResidentWarps
                       : kResidentWarps / 2;
  int64_t resident_ = kResidentWarps / warps_ + more_resident_;
  int64_t blocks_ = resident_ * gpu_.multiprocessors;
  int64_t shared_bytes_ = gpu_.shared_per_multiprocessor / resident_ - 1024;
  int64_t most_splits_ = std::clamp<int64_t>(
      problem_.depth / kLeastSplitDepth, 1, gpu_.sm >= 90 ? kMostSplits : 1);
};

}  // namespace

int64_t TiledProblem::Tiles(int64_t tile_columns) const {
  int64_t tiles = 0;
  for (const BundleShape& bundle : bundles) tiles += bundle.Tiles(tile_columns);
  return tiles;
}

bool TiledProblem::MayUseWarpgroups(const DeviceInfo& gpu) const {
  return gpu.sm == 90 && IsHalf(dtype) && (!packed || packed->ScalesInHalves());
}

Tiling Tiling::For(const TiledProblem& problem, const DeviceInfo& gpu) {
  const Tiling usual = Tiler(problem, gpu, 0).Run();
  if (problem.rows > 1 || problem.packed || !problem.MayUseWarpgroups(gpu))
    return usual;
  // Single rows need so few registers that one more block fits, which may load
  // the multiprocessors more evenly.
  const auto filled = [&](const Tiling& tiling) {
    const int64_t room = tiling.resident * gpu.multiprocessors;
    const int64_t blocks =
        problem.groups * problem.Tiles(tiling.columns) * tiling.splits;
    return blocks > room ? 0 : 100 * blocks / room;
  };
  const Tiling crowded = Tiler(problem, gpu, 1).Run();
  return filled(crowded) > filled(usual) ? crowded : usual;
}

bool IsInPieces(const View& view) {
  return view.strides.back() == 1 &&
         view.VectorWidth() * SizeOf(view.dtype) == kPieceBytes;
}

std::string Accessor(InstructionWriter& writer, std::string_view signature,
                     const Dim& rows, const std::string& value) {
  return fmt::format("  static {} {{\n{}{}  return {}; }}\n", signature,
                     writer.IndexType(rows), writer.TakeSizes(), value);
}

std::string ColumnAccessor(InstructionWriter& writer,
                           const std::string& address) {
  return Accessor(writer,
                  "const char* Column(const InstructionParams& p, int tile, "
                  "int column, int operand = 0, int matrix = 0)",
                  1, fmt::format("reinterpret_cast<const char*>({})", address));
}

std::string RowFunctions(InstructionWriter& writer, size_t input) {
  const View& view = writer.instruction().inputs[input];
  const Shape leading(view.shape.begin(), view.shape.end() - 1);
  const Dim rows = ElementCount(leading);
  std::string text =
      Accessor(writer, "const void* Row(const InstructionParams& p, int row)",
               rows, "&" + writer.Input(input, writer.Split(leading, "row")));
  text += Accessor(writer, "Int64 RowStep(const InstructionParams& p)", rows,
                   writer.Number(view.strides.back()));
  return text + Accessor(writer, "int RowCount(const InstructionParams& p)",
                         rows, writer.Number(rows));
}

KernelSource TiledSource(const TiledProblem& problem, const Tiling& tiling,
                         ConfigText text) {
  const int64_t stage_bytes = StageBytes(problem, tiling);
  const int64_t sums_bytes = tiling.warps_along * tiling.rows *
                             (tiling.columns + 4) * SizeOf(DType::kF32);
  text.AddTypes({{"Element", problem.dtype},
                 {"Sum", IsFloat(problem.dtype) ? DType::kF32 : DType::kU32}});
  text.AddIntegers({{"Rows", tiling.rows},
                    {"Depth", problem.depth},
                    {"Tiles", problem.Tiles(tiling.columns)},
                    {"TileColumns", tiling.columns},
                    {"Splits", tiling.splits},
                    {"Warps", tiling.warps},
                    {"WarpsAlong", tiling.warps_along},
                    {"SlabDepth", tiling.slab_depth},
                    {"StageDepth", tiling.warps_along * tiling.slab_depth},
                    {"StageBytes", stage_bytes},
                    {"Stages", tiling.stages}});
  text.AddFlags({{"Packed", problem.packed.has_value()},
                 {"Warpgroups", tiling.warpgroups},
                 {"StartsEarly", problem.starts_early},
                 {"ReadsOnce", problem.reads_once},
                 {"ComputesRows", problem.computes_rows},
                 {"AlignedRows", problem.aligned_rows},
                 {"AlignedColumns", problem.aligned_columns}});
  if (problem.packed) {
    const int64_t sums = PanelsOfWarp(tiling) * tiling.rows;
    problem.packed->AddTo(
        text, {tiling.slab_depth, (sums > 32 ? 64 : 128) / PanelsOfWarp(tiling),
               tiling.warpgroups});
  }
  if (tiling.warpgroups)
    text.AddFunction((problem.packed ? RowProductSource : KeyProductSource)(
        problem.dtype, static_cast<int>(tiling.rows)));
  // Single warps would spill the operands of so many rows.
  const bool crowded = !problem.packed && !tiling.warpgroups &&
                       tiling.rows * SizeOf(problem.dtype) > 128;
  return EntrySource(
      {.header = "product/tiled",
       .function = fmt::format("MultiplyTiles<Config, {}<Config>, {}<Config>>",
                               problem.grouping,
                               problem.packed ? "PackedTile" : "PlainTile"),
       .launch = "InstructionParams",
       .threads = static_cast<int>(32 * tiling.warps),
       .resident = crowded ? 1 : static_cast<int>(tiling.resident),
       .shared_bytes =
           static_cast<int>(std::max(tiling.stages * stage_bytes, sums_bytes)),
       .cluster = static_cast<int>(tiling.splits)},
      text);
}

}  // namespace graft::cuda
