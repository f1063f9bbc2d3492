#include "graft/backends/cuda/product/weight_product.h"

#include <numeric>

#include "graft/backends/cuda/codegen/region_writer.h"
#include "graft/backends/cuda/libraries/blas.h"
#include "graft/backends/cuda/product/launch.h"
#include "graft/backends/cuda/product/tiled.h"
#include "graft/ir/support/status.h"

namespace graft::cuda {
namespace {

// The rows of a group, for few rows a matrix and for many.
constexpr int64_t kSmallGroup = 16;
constexpr int64_t kLargeGroup = 64;
// For more rows it pays to unpack the weights for cuBLASLt.
constexpr int64_t kMostRowsInPlace = 256;
constexpr int64_t kUsualRows = 512;  // Of a part of a prompt.
constexpr int64_t kMostUnpackedBytes = int64_t{1} << 30;
constexpr int64_t kMostRows = INT32_MAX / 2;

// One way to multiply, which serves up to `most_rows`.
struct Way {
  int64_t most_rows = 0;
  std::function<absl::Status(const LaunchContext&, const SymbolValues&,
                             const InstructionParams&, int64_t rows)>
      launch;
};

// What decides the matrix of each row of an expert product, and which indices
// are bad.
auto ChoiceOf(const Instruction& instruction) {
  const auto& fused = std::get<FusedRegion>(instruction.op);
  return std::tuple(
      instruction.inputs.back(), instruction.inputs[1].shape[0],
      instruction.output.shape.end()[-2],
      fused.region.nodes[*fused.product->gather].As<Gather>()->wrap);
}

// Whether an earlier product has made the same choice. It lets later kernels
// start only once its indices are written, and it reports those that are bad.
bool FollowsSameChoice(const Instruction& instruction, const Program& program) {
  for (const Instruction* earlier = &instruction;
       earlier != program.instructions.data();) {
    --earlier;
    if (std::ranges::count(earlier->Outputs(), instruction.inputs.back().buffer,
                           &View::buffer) != 0)
      return false;
    const auto* fused = std::get_if<FusedRegion>(&earlier->op);
    if (fused != nullptr && fused->kind == Fused::Kind::kExpertProduct)
      return ChoiceOf(*earlier) == ChoiceOf(instruction);
  }
  return false;
}

class ProductPlanner {
 public:
  ProductPlanner(const Instruction& instruction, const Program& program,
                 const DeviceInfo& gpu)
      : instruction_(instruction),
        program_(program),
        gpu_(gpu),
        fused_(std::get<FusedRegion>(instruction.op)),
        product_(*fused_.product),
        writer_(instruction, program.symbols),
        leading_(out_.shape.begin(), out_.shape.end() - 1),
        rows_(ElementCount(leading_)),
        range_(rows_.Bounds(program.symbols)),
        weights_(product_.weights.size()) {
    std::iota(weights_.begin(), weights_.end(), 1);
    problem_ = {
        .dtype = x_.dtype,
        .depth = x_.shape.back().offset(),
        .bundles = {{out_.shape.back().offset()}},
        .computes_rows = !fused_.region.node(product_.rows).Is<Parameter>(),
        .aligned_rows = IsInPieces(x_)};
    if (product_.packed) {
      problem_.packed.emplace(*product_.packed, instruction, weights_);
    } else {
      problem_.aligned_columns = IsInPieces(stack_.WithAxisLast(1));
    }
  }

  absl::StatusOr<Launcher> Plan() {
    if (range_.max > kMostRows)
      return ResourceExhausted("{} rows are too many to plan for; bound them",
                               rows_.ToString());
    if (program_.traits.batch_invariant) {
      AddOnlyWay();
    } else {
      product_.gather ? AddExpertWays() : AddMatrixWays();
    }
    launcher_.launch = [&instruction = instruction_, &program = program_,
                        count = rows_,
                        ways = std::move(ways_)](const LaunchContext& context,
                                                 const SymbolValues& sizes) {
      const int64_t rows = Bound(count, program, sizes);
      if (rows == 0) return absl::OkStatus();
      return std::ranges::lower_bound(ways, rows, {}, &Way::most_rows)
          ->launch(context, sizes,
                   ParamsOf(instruction, instruction.inputs.size(), context),
                   rows);
    };
    return std::move(launcher_);
  }

 private:
  // Whether some launch would take a further way that serves so many rows.
  bool Needs(int64_t most_rows) const {
    return most_rows >= range_.min && range_.max > 0 &&
           (ways_.empty() || ways_.back().most_rows < range_.max);
  }

  // The tiling alone decides the order of a row's sums.
  void AddOnlyWay() {
    if (!product_.gather) return AddTiled(kMostRows, kLargeGroup, 1);
    const int64_t matrices = stack_.shape[0].offset();
    problem_.grouping = "RowsByMatrix";
    AddTiled(kMostRows, kSmallGroup, matrices, matrices);
  }

  void AddMatrixWays() {
    AddTiled(kSmallGroup, kSmallGroup, 1);
    const std::optional<BlasProduct> library = LibraryProduct();
    if (problem_.MayUseWarpgroups(gpu_)) AddTiled(kLargeGroup, kLargeGroup, 1);
    const int64_t most = library ? kMostRowsInPlace : kMostRows;
    const int64_t group =
        problem_.MayUseWarpgroups(gpu_) ? 2 * kLargeGroup : kLargeGroup;
    AddTiled(most, group,
             CeilDiv(std::min({most, range_.max, kUsualRows}), group));
    if (library && Needs(kMostRows)) AddUnpacked(*library);
  }

  void AddExpertWays() {
    const int64_t matrices = stack_.shape[0].offset();
    problem_.grouping = "RowsAlone";
    problem_.starts_early = FollowsSameChoice(instruction_, program_);
    if (leading_.back() == 1) AddTiled(kSmallGroup, 1, kSmallGroup);
    problem_.starts_early = false;
    problem_.grouping = "RowsByMatrix";
    AddTiled(std::max(matrices * kSmallGroup / 2, 2 * kSmallGroup), kSmallGroup,
             matrices, matrices);
    AddTiled(kMostRows, kLargeGroup, matrices, matrices);
  }

  // `groups` is their usual number. With `matrices`, the rows are sorted first.
  void AddTiled(int64_t most_rows, int64_t group_rows, int64_t groups,
                int64_t matrices = 0) {
    if (!Needs(most_rows)) return;
    // Programs with other bounds then give the same bits.
    const int64_t tiled_for = program_.traits.batch_invariant
                                  ? most_rows
                                  : std::min(most_rows, range_.max);
    most_rows = std::min(most_rows, range_.max);
    problem_.rows = std::min(group_rows, tiled_for);
    problem_.groups = std::min(groups, tiled_for);
    problem_.reads_once = group_rows <= kSmallGroup || most_rows <= group_rows;
    if (!product_.gather) problem_.starts_early = most_rows <= group_rows;
    const Tiling tiling = Tiling::For(problem_, gpu_);
    const auto most_groups = [=](int64_t rows) {
      return std::min(rows, matrices + CeilDiv(rows, group_rows));
    };
    ConfigText text = Functions(tiling.columns);
    const size_t first = launcher_.sources.size();
    if (matrices > 0) {
      text.AddIntegers(
          {{"Matrices", matrices}, {"MostGroups", most_groups(most_rows)}});
      AddSort(text, tiling.rows);
      NeedWorkspace(int64_t{sizeof(SortedRows)} +
                    most_groups(most_rows) * int64_t{sizeof(RowGroup)} +
                    (most_rows + matrices) * int64_t{sizeof(int)});
    }
    launcher_.sources.push_back(TiledSource(problem_, tiling, text));
    ways_.push_back(
        {most_rows, [=, tiles = problem_.Tiles(tiling.columns)](
                        const LaunchContext& context, const SymbolValues&,
                        const InstructionParams& params, int64_t rows) {
           if (matrices > 0)
             GRAFT_RETURN_IF_ERROR(context.Launch(first, 1, params));
           return context.Launch(first + (matrices > 0),
                                 most_groups(rows) * tiles * tiling.splits,
                                 params);
         }});
  }

  void AddSort(ConfigText text, int64_t group_rows) {
    text.AddIntegers({{"Rows", group_rows}});
    launcher_.sources.push_back(
        EntrySource({"product/row_groups", "SortRows<Config>",
                     "InstructionParams", kSortThreads},
                    text));
  }

  void NeedWorkspace(int64_t bytes) {
    launcher_.workspace_bytes = std::max(launcher_.workspace_bytes, bytes);
  }

  int64_t UnpackedBytes() const {
    return CeilDiv(columns_, kPanelRows) * kPanelRows * problem_.depth *
           SizeOf(out_.dtype);
  }

  // With weights in a buffer that comes after the program's.
  std::optional<BlasProduct> LibraryProduct() const {
    const int64_t depth = problem_.depth;
    const std::optional<View> left = x_.Reshaped({1, rows_, depth});
    const std::optional<View> result = out_.Reshaped({1, rows_, columns_});
    if (!left || !result || !IsHalf(out_.dtype) || depth % 8 != 0 ||
        UnpackedBytes() > kMostUnpackedBytes)
      return std::nullopt;
    const View weights{static_cast<int>(program_.buffers.size()),
                       out_.dtype,
                       0,
                       {1, depth, columns_},
                       {0, 1, depth}};
    return BlasProduct::For({MatMul{}, "", {*left, weights}, *result},
                            program_);
  }

  void AddUnpacked(const BlasProduct& library) {
    constexpr int64_t kUnpackWarps = 4;
    constexpr int64_t kSlabDepth = 256;
    const int64_t panels = CeilDiv(columns_, kPanelRows);
    ConfigText text;
    text.AddIntegers({{"Depth", problem_.depth},
                      {"Tiles", panels},
                      {"Warps", kUnpackWarps},
                      {"SlabDepth", kSlabDepth},
                      {"StageDepth", kSlabDepth}});
    problem_.packed->AddTo(text, {kSlabDepth, kChunkCodes});
    text.AddFunction(ColumnFunction(kPanelRows));
    const size_t kernel = launcher_.sources.size();
    launcher_.sources.push_back(
        EntrySource({"product/unpack", "Unpack<Config>", "InstructionParams",
                     32 * kUnpackWarps},
                    text));
    launcher_.uses_blas = true;
    NeedWorkspace(UnpackedBytes());
    ways_.push_back(
        {kMostRows,
         [kernel,
          blocks = CeilDiv(panels * CeilDiv(problem_.depth, kSlabDepth),
                           kUnpackWarps),
          product = library,
          buffers = std::vector<void*>(program_.buffers.size() + 1)](
             const LaunchContext& context, const SymbolValues& sizes,
             const InstructionParams& params, int64_t) mutable {
           GRAFT_RETURN_IF_ERROR(context.Launch(kernel, blocks, params));
           std::ranges::copy(context.buffers, buffers.begin());
           buffers.back() = context.workspace;
           return product.Launch(*context.blas, buffers, sizes, context.stream);
         }});
  }

  std::string ColumnFunction(int64_t tile_columns) {
    const std::string column = fmt::format("Int64(min(tile * {} + column, {}))",
                                           tile_columns, columns_ - 1);
    const Coordinates matrix(product_.gather ? 1 : 0, "Int64(matrix)");
    return ColumnAccessor(
        writer_, product_.packed
                     ? PanelAddress(writer_, weights_, matrix, column)
                     : "&" + writer_.Input(1, {matrix[0], "0LL", column}));
  }

  ConfigText Functions(int64_t tile_columns) {
    ConfigText text;
    text.AddFunction(ColumnFunction(tile_columns));
    if (!product_.packed)
      text.AddIntegers({{"ColumnStep", stack_.strides[1].offset()}});
    text.AddFunction(RowFunctions(writer_, 0));
    if (problem_.computes_rows) text.AddFunction(RowElementFunction());
    if (product_.gather) text.AddFunction(MatrixFunction());
    Coordinates at = writer_.Split(leading_, "row");
    at.emplace_back("x");
    const std::string target = writer_.Output(0, at);
    text.AddFunction(
        fmt::format("{}{}{}  const auto sum = multiply().x;\n"
                    "  const Int64 x = tile * {} + column;\n"
                    "  if (own && x < {}) {} = Narrow<{}>(sum); }}\n",
                    kFinishHead, writer_.IndexType(rows_), writer_.TakeSizes(),
                    tile_columns, columns_, target, DeviceType(out_.dtype)));
    return text;
  }

  // The view of such rows says where an element lies in their dense value.
  std::string RowElementFunction() {
    Coordinates at = writer_.Split(leading_, "row");
    at.emplace_back("Int64(depth)");
    const Shape& shape = fused_.region.type(product_.rows).shape;
    RegionWriter region(writer_);
    const std::string element =
        region
            .Element(product_.rows, RegionWriter::PlaceOf(writer_.Split(
                                        shape, writer_.Offset(x_.strides, at))))
            .text;
    return fmt::format(
        "  static {0} RowElement(const InstructionParams& p, int row, int "
        "depth) {{\n{1}{2}{3}  return Narrow<{0}>({4}); }}\n",
        DeviceType(x_.dtype), region.Definitions(), writer_.TakeSizes(),
        region.row_code(), element);
  }

  // The first matrix stands in for a bad index.
  std::string MatrixFunction() {
    Coordinates at = writer_.Split(leading_, "row");
    at.pop_back();
    const int gather = *product_.gather;
    const std::string index = writer_.Input(instruction_.inputs.size() - 1, at);
    const std::string axis =
        fmt::format("{}, {}", stack_.shape[0].offset(),
                    fused_.region.nodes[gather].As<Gather>()->wrap);
    // Before the wait, the L1 cache may hold what lay there earlier.
    return Accessor(
        writer_, "int Matrix(const InstructionParams& p, int row)", rows_,
        problem_.starts_early
            ? fmt::format("max(EntryOf(Widen(__ldcg(&{})), {}), 0LL)", index,
                          axis)
            : fmt::format("max(Seek(p, Widen({}), {}, {}), 0LL)", index, axis,
                          gather));
  }

  const Instruction& instruction_;
  const Program& program_;
  const DeviceInfo& gpu_;
  const FusedRegion& fused_;
  const WeightProduct& product_;
  InstructionWriter writer_;
  const View& x_ = instruction_.inputs[0];
  const View& stack_ = instruction_.inputs[1];
  const View& out_ = instruction_.output;
  const int64_t columns_ = out_.shape.back().offset();
  Shape leading_;
  Dim rows_;
  Range range_;
  std::vector<size_t> weights_;  // Among the inputs.
  TiledProblem problem_;
  Launcher launcher_;
  std::vector<Way> ways_;
};

}  // namespace

absl::StatusOr<Launcher> WeightProductLauncher(const Instruction& instruction,
                                               const Program& program,
                                               const DeviceInfo& gpu) {
  return ProductPlanner(instruction, program, gpu).Plan();
}

}  // namespace graft::cuda
