#include "graft/backends/cuda/product/projection_text.h"

#include <bit>

#include "graft/backends/cuda/codegen/region_writer.h"
#include "graft/ir/support/status.h"

namespace graft::cuda {

ProjectionText::ProjectionText(const Instruction& instruction,
                               const Program& program)
    : program_(program),
      fused_(std::get<FusedRegion>(instruction.op)),
      writer_(instruction, program.symbols),
      input_(Product(fused_.bundles[0], 0).operands[0]),
      type_(fused_.region.type(input_)),
      depth_(type_.shape.back().offset()),
      rows_(ElementCount({type_.shape.begin(), type_.shape.end() - 1})) {
  for (const Bundle& bundle : fused_.bundles)
    bundles_.push_back({Product(bundle, 0).types[0].shape.back().offset(),
                        std::ssize(bundle.products)});
}

std::optional<PackedFormat> ProjectionText::Format() const {
  const int product = fused_.bundles[0].products[0];
  const Dequantize* op = fused_.PackingOf(product);
  if (op == nullptr) return std::nullopt;
  return PackedFormat(*op, writer_.instruction(), fused_.WeightsOf(product));
}

ConfigText ProjectionText::ForTiles(int64_t tile_columns) {
  tile_columns_ = tile_columns;
  first_tiles_ = {0};
  for (const BundleShape& bundle : bundles_)
    first_tiles_.push_back(first_tiles_.back() + bundle.Tiles(tile_columns));
  ConfigText text;
  text.AddFunction(ColumnFunction());
  text.AddFunction(FinishFunction());
  return text;
}

// Of a value that has one row for each of the projection's.
Coordinates ProjectionText::RowOf(Value value) {
  const Shape& shape = fused_.region.type(value).shape;
  return writer_.Split({shape.begin(), shape.end() - 1}, "row");
}

Coordinates ProjectionText::At(Value value, std::string column) {
  Coordinates at = RowOf(value);
  at.push_back(std::move(column));
  return at;
}

std::string ProjectionText::ColumnIn(size_t bundle) const {
  return fmt::format("(tile - {0}) * {1} + column % {1}", first_tiles_[bundle],
                     PerTile(bundle));
}

// Past the end of the weights a tile repeats their last column.
std::string ProjectionText::NearestColumn(size_t bundle) const {
  return fmt::format("Int64(min(max({}, 0), {}))", ColumnIn(bundle),
                     bundles_[bundle].columns - 1);
}

std::string ProjectionText::ColumnFunction() {
  std::string choice;
  for (size_t i = 0; i < fused_.bundles.size(); ++i) {
    const Bundle& bundle = fused_.bundles[i];
    const auto column = [&](size_t product) {
      const std::vector<size_t> inputs =
          fused_.WeightsOf(bundle.products[product]);
      return fused_.PackingOf(bundle.products[product]) != nullptr
                 ? PanelAddress(writer_, inputs, {}, NearestColumn(i))
                 : "&" + writer_.Input(inputs[0], {"0LL", NearestColumn(i)});
    };
    if (i + 1 < fused_.bundles.size())
      choice += fmt::format("tile < {} ? ", first_tiles_[i + 1]);
    choice += bundle.products.size() == 1
                  ? column(0)
                  : fmt::format("(column < {} ? {} : {})", PerTile(i),
                                column(0), column(1));
    if (i + 1 < fused_.bundles.size()) choice += " :\n    ";
  }
  return ColumnAccessor(writer_, choice);
}

std::string ProjectionText::RowsFunction(int block_threads,
                                         const StagedRow& staged) {
  const std::string head =
      "  static auto Rows(const InstructionParams& p, char* staged) {\n";
  if (!IsStaged(type_)) {
    const std::string row =
        writer_.Input(fused_.PositionOf(input_), At(input_, "0LL"));
    return fmt::format(
        "{}{}  AwaitPreviousKernelAlone();\n{}  return [=, &p](int row) {{ "
        "return reinterpret_cast<const char*>(&{}); }}; }}\n",
        head, writer_.IndexType(rows_), writer_.TakeSizes(), row);
  }
  const std::vector<View> outputs = writer_.instruction().Outputs();
  size_t finished = 0;
  for (const Bundle& bundle : fused_.bundles) finished += bundle.results.size();
  const int threads =
      block_threads / static_cast<int>(std::bit_ceil<uint64_t>(rows_.offset()));
  Team team = Team::For(threads, depth_, type_.dtype,
                        std::span(outputs).subspan(finished));
  team.apart = true;
  RegionWriter region(writer_, team);
  region.set_constant([&](const View& view) {
    return program_.buffers[view.buffer].kind == BufferPlan::Kind::kConstant;
  });
  const int64_t size = SizeOf(type_.dtype);
  region.WriteRow(
      input_, RowOf(input_),
      fmt::format("if (own) chunk.Store(staged + row * {} + x * {} + "
                  "unsigned(x) / {} * {});",
                  staged.Pitch(), size, staged.block,
                  staged.record_bytes - staged.block * size));
  for (size_t i = finished; i < outputs.size(); ++i) {
    const Value value = fused_.region.results[i];
    region.WriteRow(value, RowOf(value),
                    fmt::format("if (own && blockIdx.x == 0) chunk.Store(&{});",
                                writer_.Output(i, At(value, "x"))));
  }
  return fmt::format(
      "{0}{1}  const bool own = threadIdx.x / {2} < kRows;\n"
      "  const int row = own ? threadIdx.x / {2} : 0;\n"
      "{3}  AwaitPreviousKernelAlone();\n{4}{5}"
      "  return [=](int row) -> const char* {{ return staged + row * {6}; "
      "}}; }}\n",
      head, region.Definitions(), threads, region.early_code(),
      writer_.TakeSizes(), region.row_code(), staged.Pitch());
}

// What the epilogue reads is asked for before the tile is multiplied.
std::string ProjectionText::FinishFunction() {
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
        PerTile(i), ColumnIn(i), bundles_[i].columns, region.TakeElementCode(),
        assignments);
  }
  return fmt::format("{}{}{}{}  const auto sums = multiply();\n{}  }}\n",
                     kFinishHead, region.Definitions(), writer_.TakeSizes(),
                     region.row_code(), stores);
}

}  // namespace graft::cuda
