#include "graft/backends/cuda/product/projection.h"

#include <algorithm>
#include <bit>

#include "graft/backends/cuda/codegen/instruction_params.h"
#include "graft/backends/cuda/codegen/kernel_text.h"
#include "graft/backends/cuda/codegen/region_writer.h"
#include "graft/ir/support/status.h"

namespace graft::cuda {
namespace {

// These were chosen from sweeps of whole decode steps on an H100.
constexpr int kWarps = 8;
constexpr int kStageBytes = 16 << 10;
// A deeper ring pays in a block that streams at least twice as much as it
// holds.
constexpr int64_t kStages = 3;
constexpr int64_t kDeepStages = 4;
// Blocks are made to share a multiprocessor in twos. With more, later kernels
// start reading too early, and crowd onto the multiprocessors that free up
// first.
constexpr int kResident = 2;
constexpr double kSharedShare = 0.375;
// Of the L2 cache and of the weights, whichever is less. More outlasts the
// attention that it should hide behind.
constexpr double kAheadShare = 0.25;

bool Is(const Instruction& instruction, Fused::Kind kind) {
  const auto* fused = std::get_if<FusedRegion>(&instruction.op);
  return fused != nullptr && fused->kind == kind;
}

class ProjectionWriter {
 public:
  ProjectionWriter(const Instruction& instruction, const Program& program)
      : program_(program),
        fused_(std::get<FusedRegion>(instruction.op)),
        writer_(instruction, program.symbols),
        input_(Product(fused_.bundles[0], 0).operands[0]),
        type_(fused_.region.type(input_)),
        depth_(type_.shape.back().offset()),
        rows_(ElementCount(type_.shape).offset() / depth_) {}

  GeneratedKernel Write(const DeviceInfo& gpu) {
    const int64_t column_bytes = depth_ * SizeOf(type_.dtype);
    // Rows that are read from the cache for each tile want larger tiles.
    tile_columns_ = IsStaged(type_) ? 8 : 16;
    const int64_t step_bytes = int64_t{kWarps} * 64;
    const int64_t parts = CeilDiv(column_bytes * tile_columns_, kStageBytes);
    const int64_t steps = CeilDiv(column_bytes, parts * step_bytes);
    const int64_t stage_bytes = steps * step_bytes * tile_columns_;
    int64_t tiles = 0;
    for (const Bundle& bundle : fused_.bundles) {
      first_tiles_.push_back(tiles);
      tiles += CeilDiv(Columns(bundle), PerTile(bundle));
    }
    first_tiles_.push_back(tiles);
    const int64_t blocks =
        std::min(tiles, int64_t{kResident} * gpu.multiprocessors);
    const int64_t staged_bytes = IsStaged(type_) ? rows_ * Pitch() : 0;
    const int64_t other_bytes =
        staged_bytes + (2 * kWarps * rows_ * tile_columns_ + 1024) * 4;
    const int64_t streamed = parts * CeilDiv(tiles, blocks);
    const bool deep =
        streamed >= 2 * kDeepStages &&
        gpu.BlocksSharing(static_cast<int>(kDeepStages * stage_bytes +
                                           other_bytes)) >= kResident;
    const int64_t stages =
        std::min({deep ? kDeepStages : kStages, streamed,
                  (gpu.shared_per_block - other_bytes) / stage_bytes});
    const auto shared_bytes = static_cast<int>(std::max<int64_t>(
        stages * stage_bytes + staged_bytes,
        gpu.sm >= 90 ? kSharedShare * gpu.shared_per_multiprocessor : 0));
    ConfigText text;
    text.AddTypes({{"Element", type_.dtype}});
    text.AddIntegers(
        {{"Rows", rows_},
         {"Depth", depth_},
         {"Tiles", tiles},
         {"TileColumns", tile_columns_},
         {"FirstBlocks", std::min<int64_t>(blocks, gpu.multiprocessors)},
         {"Warps", kWarps},
         {"Steps", steps},
         {"Stages", stages},
         {"EarlyStages", gpu.sm >= 90 ? stages : 0},
         {"SharedBytes", shared_bytes}});
    text.AddFunction(ColumnFunction());
    text.AddFunction(RowsFunction());
    text.AddFunction(FinishFunction());
    return {EntrySource({.header = "product/projection",
                         .function = "Project<Config>",
                         .launch = "InstructionParams",
                         .threads = 32 * kWarps,
                         .resident = kResident,
                         .shared_bytes = shared_bytes},
                        text),
            blocks};
  }

 private:
  const Node& Product(const Bundle& bundle, size_t i) const {
    return fused_.region.nodes[bundle.products[i]];
  }
  int64_t Columns(const Bundle& bundle) const {
    return Product(bundle, 0).types[0].shape.back().offset();
  }
  // A tile has this many columns of each of the bundle's weights.
  int64_t PerTile(const Bundle& bundle) const {
    return tile_columns_ / std::ssize(bundle.products);
  }
  // Two rows that a quarter of a warp reads must not share banks.
  int64_t Pitch() const {
    return CeilDiv(depth_ * SizeOf(type_.dtype), 128) * 128 + 64;
  }

  // Of a value that has one row for each of the projection's.
  Coordinates RowOf(Value value) {
    const Shape& shape = fused_.region.type(value).shape;
    return writer_.Split({shape.begin(), shape.end() - 1}, "row");
  }
  Coordinates At(Value value, std::string column) {
    Coordinates at = RowOf(value);
    at.push_back(std::move(column));
    return at;
  }

  std::string ColumnIn(size_t i) const {
    return fmt::format("(tile - {0}) * {1} + column % {1}", first_tiles_[i],
                       PerTile(fused_.bundles[i]));
  }
  // Past the end of the weights a tile repeats their last column.
  std::string NearestColumn(size_t i) const {
    return fmt::format("Int64(min(max({}, 0), {}))", ColumnIn(i),
                       Columns(fused_.bundles[i]) - 1);
  }

  std::string ColumnFunction() {
    std::string choice;
    for (size_t i = 0; i < fused_.bundles.size(); ++i) {
      const Bundle& bundle = fused_.bundles[i];
      const auto column = [&](size_t product) {
        return writer_.Input(
            fused_.PositionOf(Product(bundle, product).operands[1]),
            {"0LL", NearestColumn(i)});
      };
      if (i + 1 < fused_.bundles.size())
        choice += fmt::format("tile < {} ? ", first_tiles_[i + 1]);
      choice += bundle.products.size() == 1
                    ? "&" + column(0)
                    : fmt::format("(column < {} ? &{} : &{})", PerTile(bundle),
                                  column(0), column(1));
      if (i + 1 < fused_.bundles.size()) choice += " :\n    ";
    }
    return fmt::format(
        "  static const char* Column(const InstructionParams& p, int tile, int "
        "column) {{\n  return reinterpret_cast<const char*>({}); }}\n",
        choice);
  }

  // Waits for the previous kernel, and returns a way to find each row.
  std::string RowsFunction() {
    const std::string head =
        "  template <class Await> static auto Rows(const InstructionParams& p, "
        "char* "
        "staged, Await await) {\n";
    if (!IsStaged(type_)) {
      const std::string row =
          writer_.Input(fused_.PositionOf(input_), At(input_, "0LL"));
      return fmt::format(
          "{}{}  await();\n{}  return [=, &p](int row) {{ return "
          "reinterpret_cast<const char*>(&{}); }}; }}\n",
          head, writer_.IndexType(rows_), writer_.TakeSizes(), row);
    }
    const std::vector<View> outputs = writer_.instruction().Outputs();
    size_t finished = 0;
    for (const Bundle& bundle : fused_.bundles)
      finished += bundle.results.size();
    const int threads =
        32 * kWarps / static_cast<int>(std::bit_ceil<uint64_t>(rows_));
    RegionWriter region(writer_,
                        Team::For(threads, depth_, type_.dtype,
                                  std::span(outputs).subspan(finished)));
    region.set_constant([&](const View& view) {
      return program_.buffers[view.buffer].kind == BufferPlan::Kind::kConstant;
    });
    region.WriteRow(
        input_, RowOf(input_),
        fmt::format("if (own) chunk.Store(staged + row * {} + x * {});",
                    Pitch(), SizeOf(type_.dtype)));
    for (size_t i = finished; i < outputs.size(); ++i) {
      const Value value = fused_.region.results[i];
      region.WriteRow(
          value, RowOf(value),
          fmt::format("if (own && blockIdx.x == 0) chunk.Store(&{});",
                      writer_.Output(i, At(value, "x"))));
    }
    return fmt::format(
        "{0}{1}  const bool own = threadIdx.x / {2} < kRows;\n"
        "  const int row = own ? threadIdx.x / {2} : 0;\n"
        "{3}  await();\n{4}{5}  __syncthreads();\n"
        "  return [=](int row) -> const char* {{ return staged + row * {6}; "
        "}}; }}\n",
        head, region.Definitions(), threads, region.early_code(),
        writer_.TakeSizes(), region.row_code(), Pitch());
  }

  // What the epilogue reads is asked for before the tile is multiplied.
  std::string FinishFunction() {
    RegionWriter region(writer_);
    std::string stores;
    for (size_t i = 0; i < fused_.bundles.size(); ++i) {
      const Bundle& bundle = fused_.bundles[i];
      for (size_t j = 0; j < bundle.products.size(); ++j)
        region.Bind(bundle.products[j], {j == 0 ? "sums.x" : "sums.y", true});
      std::string assignments;
      for (const int result : bundle.results) {
        const Value value = fused_.region.results[result];
        const Coordinates at = At(value, NearestColumn(i));
        assignments +=
            fmt::format("  {} = Narrow<{}>({});\n", writer_.Output(result, at),
                        DeviceType(fused_.region.type(value).dtype),
                        region.Element(value, RegionWriter::PlaceOf(at)).text);
      }
      stores += fmt::format(
          "  if (own && column < {} && unsigned({}) < {}) {{\n{}{}  }}\n",
          PerTile(bundle), ColumnIn(i), Columns(bundle),
          region.TakeElementCode(), assignments);
    }
    return fmt::format(
        "  template <class Multiply> static void Finish(const "
        "InstructionParams& p, "
        "int tile, int row, int column, bool own, Multiply multiply) {{\n"
        "{}{}{}  const float2 sums = multiply();\n{}  }}\n",
        region.Definitions(), writer_.TakeSizes(), region.row_code(), stores);
  }

  const Program& program_;
  const FusedRegion& fused_;
  InstructionWriter writer_;
  Value input_;
  Type type_;  // Of the input.
  int64_t depth_;
  int64_t rows_;
  int64_t tile_columns_ = 0;
  std::vector<int64_t> first_tiles_;  // Of each bundle, then their count.
};

}  // namespace

GeneratedKernel GenerateProjection(const Instruction& instruction,
                                   const Program& program,
                                   const DeviceInfo& gpu) {
  return ProjectionWriter(instruction, program).Write(gpu);
}

ReadAhead ReadAheadOf(const Instruction& instruction, const Program& program,
                      const DeviceInfo& gpu) {
  using enum Fused::Kind;
  if (gpu.sm < 90 || &instruction == &program.instructions.front() ||
      &instruction == &program.instructions.back() ||
      !Is(*(&instruction - 1), kAppend) || !Is(instruction, kProjection) ||
      !Is(*(&instruction + 1), kProjection))
    return {};
  const Instruction& next = *(&instruction + 1);
  const auto& fused = std::get<FusedRegion>(next.op);
  const std::vector<int>& products = fused.bundles[0].products;
  const auto weights = [&](int product) {
    return next
        .inputs[fused.PositionOf(fused.region.nodes[product].operands[1])];
  };
  ReadAhead ahead{{weights(products.front()), weights(products.back())}};
  View& second = ahead.starts[1];
  const int64_t size = SizeOf(second.dtype);
  const int64_t all =
      ElementCount(second.shape).offset() * size * std::ssize(products);
  constexpr int64_t kLine = 128;
  ahead.bytes = static_cast<int>(
      static_cast<int64_t>(kAheadShare * std::min(all, gpu.l2_bytes)) / 2 /
      kLine * kLine);
  if (products.size() == 1) second.offset = second.offset + ahead.bytes / size;
  return ahead;
}

absl::Status LaunchTranspose(Gpu& gpu, const TensorRef& matrix, void* to,
                             StreamHandle stream) {
  ConfigText text;
  text.AddTypes({{"Element", matrix.dtype}});
  GRAFT_ASSIGN_OR_RETURN(
      const Kernel kernel,
      gpu.Load(EntrySource({"product/projection", "Transpose<Config>",
                            "TransposeLaunch", kTransposeSide * kTransposeSide},
                           text)));
  return gpu.Launch(
      kernel,
      CeilDiv(matrix.shape[0], kTransposeSide) *
          CeilDiv(matrix.shape[1], kTransposeSide),
      TransposeLaunch{matrix.data, to, matrix.shape[0], matrix.shape[1]},
      stream);
}

}  // namespace graft::cuda
