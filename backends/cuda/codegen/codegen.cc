#include "graft/backends/cuda/codegen/codegen.h"

#include <algorithm>
#include <bit>

#include "graft/backends/cuda/codegen/instruction_params.h"
#include "graft/backends/cuda/codegen/region_writer.h"
#include "graft/ir/row_chain.h"
#include "graft/ir/support/status.h"

namespace graft::cuda {
namespace {

constexpr int kThreads = 256;
// A block of chunks for each multiprocessor of a large GPU.
constexpr int64_t kFewestChunks = int64_t{128} * kThreads;
// From this many rows on, the blocks of a chain fill any GPU however small.
constexpr int64_t kManyRows = 4096;

Dim RoundedUp(const Dim& a, int64_t b) { return FloorDiv(a + b - 1, b); }

class Generator {
 public:
  Generator(const Instruction& instruction, const SymbolRanges& symbols)
      : instruction_(instruction),
        out_(instruction.output),
        symbols_(symbols),
        writer_(instruction, symbols) {}

  GeneratedKernel operator()(const Reshape&) {
    const View& from = instruction_.inputs[0];
    return EachElement([&](const Coordinates& at, const std::string& target) {
      Line("{} = {};", target,
           writer_.Read(
               0, from.shape == out_.shape ? at : Split(from.shape, "place")));
    });
  }

  GeneratedKernel operator()(const Size& op) {
    return Map([&](const Coordinates&) { return Number(op.value); });
  }
  GeneratedKernel operator()(const Iota&) {
    return Map([](const Coordinates&) { return "Int64(place)"; });
  }
  GeneratedKernel operator()(const Cast&) {
    return Map([&](const Coordinates& at) { return Widened(0, at); });
  }

  GeneratedKernel operator()(const Elementwise& op) {
    return Map([&](const Coordinates& at) {
      std::vector<std::string> operands;
      operands.reserve(instruction_.inputs.size());
      for (size_t i = 0; i < instruction_.inputs.size(); ++i)
        operands.push_back(Widened(i, at));
      return ApplySource(op.fn, operands);
    });
  }

  GeneratedKernel operator()(const Gather& op) {
    const Coordinates at = BeginElements();
    const View& axes = instruction_.inputs[1];
    Line("Int64 offset = 0;");
    Line("bool found = true;");
    for (int axis = 0; axis < axes.rank(); ++axis) {
      Line("const Int64 entry{} = Seek(p, {}, {}, {});", axis,
           Input(2 + axis, at), Number(axes.shape[axis]), op.wrap);
      Line("found = found && entry{} >= 0;", axis);
      Line("offset += entry{} * {};", axis, Number(axes.strides[axis]));
    }
    Line("{} = found ? (&{})[offset] : {}();", Output(at), Input(0, at),
         DeviceType(out_.dtype));
    return EndElements();
  }

  // Updates that combine go in their order, on one thread for each line.
  GeneratedKernel operator()(const Scatter& op) {
    const bool replaces = op.kind == ScatterKind::kReplace;
    // The order of such updates does not matter.
    const bool atomic =
        out_.dtype == DType::kI32 &&
        (op.kind == ScatterKind::kMin || op.kind == ScatterKind::kMax);
    Shape spread = instruction_.inputs[1].shape;
    const Dim length =
        replaces || atomic ? 1 : std::exchange(spread[op.axis], 1);
    BeginLoop(ElementCount(spread), "blockIdx.x * blockDim.x + threadIdx.x",
              "gridDim.x * blockDim.x");
    Coordinates at = Split(spread, "i");
    Coordinates first = at;
    first[op.axis] = "0LL";
    if (!replaces && !atomic) at[op.axis] = "x";
    Line("for (Int64 x = 0; x < {}; ++x) {{", Number(length));
    Line("  const Int64 entry = Seek(p, {}, {}, true);", Input(0, at),
         Number(out_.shape[op.axis]));
    Line("  if (entry < 0) continue;");
    Line("  auto& target = (&{})[entry * {}];", Output(first),
         Number(out_.strides[op.axis]));
    if (atomic) {
      Line("  atomic{}(&target, {});",
           op.kind == ScatterKind::kMin ? "Min" : "Max", Input(1, at));
    } else {
      Line("  target = {};",
           replaces ? Input(1, at)
                    : fmt::format("Narrow<{}>(fn::{}_of(Widen(target), {}))",
                                  DeviceType(out_.dtype), Name(op.kind),
                                  Widened(1, at)));
    }
    Line("}}");
    return End(kThreads, RoundedUp(ElementCount(spread), kThreads));
  }

  GeneratedKernel operator()(const TopK& op) {
    const View& row = instruction_.inputs[0];
    const int64_t length = row.shape.back().Bounds(symbols_).max;
    const std::string count = Number(op.count) + ",";
    if (!IsFloat(row.dtype) || SizeOf(row.dtype) > 4 ||
        !Range{1, kMaxWarpRow}.Contains(length))
      return Rows(op.kName, RowThreads(), count);
    return Rows("short_topk", 32, count,
                fmt::format("<{}>", CeilDiv(length, 32)));
  }
  GeneratedKernel operator()(const Reduce& op) {
    return Rows(Name(op.kind), RowThreads());
  }
  GeneratedKernel operator()(const Softmax& op) {
    return Rows(op.kName, RowThreads());
  }
  GeneratedKernel operator()(const CumSum& op) { return Rows(op.kName, 32); }

  GeneratedKernel operator()(const FusedRegion& op) {
#define GRAFT_FUSION(enumerator, folder)  \
  if (op.kind == Fused::Kind::enumerator) \
    return fusions::folder::WriteKernel(writer_);
#include "graft/ir/fusions.def"
#undef GRAFT_FUSION
    for (int id = 0; id < std::ssize(op.region.nodes); ++id) {
      const Node& node = op.region.nodes[id];
      if (node.Is<MatMul>()) return Addmm(op, id);
      const auto* reduce = node.As<Reduce>();
      if (reduce != nullptr && !IsShortSum(op.region, node))
        return ChainByRows(
            op.region,
            op.region.type(node.operands[0]).shape[reduce->axis].offset());
    }
    return EachElement([&](const Coordinates& at, const std::string& target) {
      RegionWriter region(writer_);
      Line("{}", ResultCode(region, op.region, at, target));
    });
  }

  GeneratedKernel operator()(const MatMul&) {
    const Shape batch(out_.shape.begin(), out_.shape.end() - 2);
    Coordinates at = Split(batch, "i / tiles");
    at.insert(at.end(), {"y", "x"});
    return Tiles(ElementCount(batch), out_.shape.end()[-2],
                 instruction_.inputs[0].shape.back(),
                 {Widened(0, at), Widened(1, at), Store(at, "value")});
  }

  // A thread takes one column of the state through all tokens.
  GeneratedKernel operator()(const Recurrence&) {
    using enum Recurrence::Operand;
    const Shape columns = {out_.shape[0], out_.shape[1], out_.shape[3]};
    BeginLoop(ElementCount(columns), "blockIdx.x * blockDim.x + threadIdx.x",
              "gridDim.x * blockDim.x");
    const Coordinates at = Split(columns, "i");
    const Coordinates column = {at[0], at[1], "t", at[2]};
    const auto of_key = [&](size_t i) {
      return Input(i, {at[0], at[1], "t", "d"});
    };
    const std::string each_row =
        fmt::format("for (Int64 d = 0; d < {}; ++d)",
                    Number(instruction_.inputs[kState].shape[2]));
    Line("const auto state = [&](Int64 d) -> auto& {{");
    Line("  return const_cast<{}&>({}); }};", DeviceType(out_.dtype),
         Input(kState, {at[0], at[1], "d", at[2]}));
    Line("for (Int64 t = 0; t < {}; ++t) {{", Number(out_.shape[2]));
    Line("  auto written = {};", Input(kValue, column));
    Line("  {} written -= {} * (state(d) *= {});", each_row, of_key(kErase),
         of_key(kDecay));
    Line("  decltype(written) sum = 0;");
    Line("  {} sum += {} * (state(d) += {} * written);", each_row,
         of_key(kQuery), of_key(kKey));
    Line("  {} = sum;\n  }}", Output(column));
    return End(kThreads, RoundedUp(ElementCount(columns), kThreads));
  }

  // These have kernels of their own.
  GeneratedKernel operator()(const Sample&) { return {}; }
  GeneratedKernel operator()(const AllReduce&) { return {}; }
  GeneratedKernel operator()(const AllGather&) { return {}; }
  GeneratedKernel operator()(const Attention&) { return {}; }
  GeneratedKernel operator()(const VarlenAttention&) { return {}; }
  GeneratedKernel operator()(const LinearAttention&) { return {}; }

 private:
  template <class... Args>
  void Line(fmt::format_string<Args...> text, Args&&... args) {
    body_ += "  " + fmt::format(text, std::forward<Args>(args)...) + "\n";
  }

  std::string Number(const Dim& dim) { return writer_.Number(dim); }
  Coordinates Split(const Shape& shape, const std::string& position) {
    return writer_.Split(shape, position);
  }
  std::string Input(size_t i, const Coordinates& at) {
    return writer_.Input(i, at);
  }
  std::string Widened(size_t i, const Coordinates& at) {
    return fmt::format("Widen({})", writer_.Read(i, at));
  }
  std::string Output(const Coordinates& at) { return writer_.Output(0, at); }
  std::string Store(const Coordinates& at, const std::string& value) {
    return Assign(Output(at), value);
  }
  std::string Assign(const std::string& target, const std::string& value) {
    return fmt::format("{} = Narrow<{}>({});", target, DeviceType(out_.dtype),
                       value);
  }

  std::string ResultCode(RegionWriter& writer, const Region& region,
                         const Coordinates& at, const std::string& target) {
    const std::string value =
        writer.Element(region.results[0], RegionWriter::PlaceOf(at)).text;
    return fmt::format("{{\n{}{}  {} }}", writer.Definitions(),
                       writer.row_code(), Assign(target, value));
  }

  void BeginLoop(const Dim& count, std::string_view first,
                 std::string_view stride) {
    body_ += writer_.IndexType(count);
    if (instruction_.commits) Line("if (p.fault->instruction != 0) return;");
    Line("for (Index i = {}; i < Index({}); i += {}) {{", first, Number(count),
         stride);
  }

  GeneratedKernel End(int threads, const Dim& blocks) {
    Line("}}");
    return {InstructionKernel(writer_.TakeSizes() + body_, threads), blocks};
  }

  Coordinates BeginElements() {
    BeginLoop(ElementCount(out_.shape), "blockIdx.x * blockDim.x + threadIdx.x",
              "gridDim.x * blockDim.x");
    return Split(out_.shape, "i");
  }
  GeneratedKernel EndElements() {
    return End(kThreads, RoundedUp(ElementCount(out_.shape), kThreads));
  }

  // The neighbours of a row that one thread takes. Small tensors need all the
  // threads that they can get.
  int64_t ChunkWidth() const {
    const int64_t most = ElementCount(out_.shape).Bounds(symbols_).max;
    int64_t width = out_.VectorWidth();
    while (width > 1 && most / width < kFewestChunks) width /= 2;
    return width;
  }

  // `write(at, target)` sets `target` to the element at `at`, whose row-major
  // position is `place`.
  template <class Write>
  GeneratedKernel EachElement(Write write) {
    const int64_t width = ChunkWidth();
    if (width == 1) {
      const Coordinates at = BeginElements();
      Line("[[maybe_unused]] const Index place = i;");
      write(at, Output(at));
      return EndElements();
    }
    writer_.BeginChunks(width);
    Shape chunks = out_.shape;
    chunks.back() = FloorDiv(chunks.back(), width);
    BeginLoop(ElementCount(chunks), "blockIdx.x * blockDim.x + threadIdx.x",
              "gridDim.x * blockDim.x");
    Coordinates at = Split(chunks, "i");
    Line("const Int64 first = {} * {};", at.back(), width);
    Line("using Piece = Chunk<{}, {}>;", DeviceType(out_.dtype), width);
    const size_t declarations = body_.size();
    Line("Piece::Elements elements;\n#pragma unroll");
    Line("for (int x = 0; x < {}; ++x) {{", width);
    Line("[[maybe_unused]] const Int64 place = Int64(i) * {} + x;", width);
    at.back() = kInChunk;
    body_ += writer_.IndexType(ElementCount(out_.shape));
    write(at, "elements.at[x]");
    body_.insert(declarations, writer_.chunks());
    at.back() = "first";
    Line("}}\n  Piece(elements).StoreGlobal(&{});", Output(at));
    return End(kThreads, RoundedUp(ElementCount(chunks), kThreads));
  }

  template <class Value>
  GeneratedKernel Map(Value value) {
    return EachElement([&](const Coordinates& at, const std::string& target) {
      Line("{}", Assign(target, value(at)));
    });
  }

  // Code for the row `y` and the column `x`.
  struct ProductCode {
    std::string left;
    std::string right;
    std::string store;  // Of `value`.
  };

  GeneratedKernel Tiles(const Dim& products, const Dim& m, const Dim& k,
                        const ProductCode& code) {
    const Dim& n = out_.shape.back();
    const Dim tiles = RoundedUp(m, kProductTile) * RoundedUp(n, kProductTile);
    BeginLoop(products * tiles, "blockIdx.x", "gridDim.x");
    Line("const Index tiles = {};", Number(tiles));
    Line("MultiplyTile(i % tiles, {}, {}, {},", Number(m), Number(n),
         Number(k));
    Line("    [&](Int64 y, Int64 x) {{ return {}; }},", code.left);
    Line("    [&](Int64 y, Int64 x) {{ return {}; }},", code.right);
    Line("    [&](Int64 y, Int64 x, auto value) {{ {} }});", code.store);
    return End(kProductTile * kProductTile, products * tiles);
  }

  GeneratedKernel Addmm(const FusedRegion& op, int product) {
    const auto as_matrix = [&](const Shape& shape) {
      Coordinates at = Split({shape.begin(), shape.end() - 1}, "y");
      at.emplace_back("x");
      return at;
    };
    const Shape& left = instruction_.inputs[op.addmm.rows].shape;
    const Coordinates at = as_matrix(out_.shape);
    RegionWriter region(writer_);
    region.Bind(product, {"value"});
    return Tiles(1, ElementCount({left.begin(), left.end() - 1}), left.back(),
                 {Widened(op.addmm.rows, as_matrix(left)),
                  Widened(op.addmm.weights, {"y", "x"}),
                  ResultCode(region, op.region, at, Output(at))});
  }

  // About four elements a thread.
  int RowThreads() const {
    const int64_t length = std::clamp<int64_t>(
        instruction_.inputs[0].shape.back().Bounds(symbols_).max, 128, 4096);
    return static_cast<int>(std::bit_ceil(static_cast<uint64_t>(length)) / 4);
  }

  GeneratedKernel Rows(std::string_view name, int threads,
                       std::string_view arguments = "",
                       std::string_view constants = "") {
    const Shape rows(out_.shape.begin(), out_.shape.end() - 1);
    BeginLoop(ElementCount(rows), "blockIdx.x", "gridDim.x");
    Coordinates at = Split(rows, "i");
    at.emplace_back("x");
    Line("row::{}_of{}({},{}", name, constants,
         Number(instruction_.inputs[0].shape.back()), arguments);
    Line("    [&](Int64 x) {{ return {}; }},", Widened(0, at));
    Line("    [&](Int64 x, auto value) {{ {} }});", Store(at, "value"));
    return End(threads, ElementCount(rows));
  }

  // A block for each row, whose one element may be all there is of the result.
  GeneratedKernel ChainByRows(const Region& chain, int64_t length) {
    const Shape rows(out_.shape.begin(),
                     out_.shape.end() - !out_.shape.empty());
    const bool whole = !out_.shape.empty() && out_.shape.back() != 1;
    const int64_t share = ElementCount(rows).Bounds(symbols_).max < kManyRows
                              ? 8
                              : 64 / std::max<int64_t>(SizeOf(out_.dtype), 2);
    const int threads = static_cast<int>(
        std::bit_ceil(std::clamp<uint64_t>(length / share, 32, 1024)));
    RegionWriter region(writer_, Team::For(threads, length, out_.dtype,
                                           {&out_, whole ? 1U : 0U}));
    BeginLoop(ElementCount(rows), "blockIdx.x", "gridDim.x");
    const Coordinates row = Split(rows, "i");
    Coordinates at = row;
    at.resize(out_.shape.size(), whole ? "x" : "0LL");
    std::string store;
    if (whole) {
      region.WriteRow(chain.results[0], row,
                      fmt::format("chunk.StoreGlobal(&{});", Output(at)));
    } else {
      store =
          "if (Team::leads()) " +
          Store(
              at,
              region.Element(chain.results[0], RegionWriter::PlaceOf(at)).text);
    }
    Line("{{\n{}{}  {} }}", region.Definitions(), region.row_code(), store);
    Line("__syncthreads();");
    return End(threads, ElementCount(rows));
  }

  const Instruction& instruction_;
  const View& out_;
  const SymbolRanges& symbols_;
  InstructionWriter writer_;
  std::string body_;
};

}  // namespace

GeneratedKernel Generate(const Instruction& instruction,
                         const SymbolRanges& symbols) {
  Generator generator(instruction, symbols);
  return std::visit(generator, instruction.op);
}

std::string AppendFunctions(const Instruction& instruction,
                            const SymbolRanges& symbols) {
  const Region& region = std::get<FusedRegion>(instruction.op).region;
  InstructionWriter writer(instruction, symbols);
  std::string text;
  for (size_t i = 0; i < 3; ++i) {
    const Type& type = region.type(region.results[i]);
    RegionWriter row(writer,
                     Team::For(32, type.shape.back().offset(), type.dtype, {}));
    Coordinates head = {"batch", "head"};
    if (type.rank() == 4) head.emplace_back("0LL");
    row.WriteRow(region.results[i], head, "store(x, chunk);");
    text += fmt::format(
        "  template <class Store> static void {}(const InstructionParams& p, "
        "Int64 batch, Int64 head, Store store) {{\n{}{}{}  }}\n",
        std::array{"Query", "NewKey", "NewValue"}[i], row.Definitions(),
        writer.TakeSizes(), row.row_code());
  }
  return text;
}

std::string TokenFunctions(const Instruction& instruction,
                           const SymbolRanges& symbols) {
  const auto& fused = std::get<FusedRegion>(instruction.op);
  const Region& region = fused.region;
  const Node& token = region.nodes[fused.recurrence];
  const LinearAttention& op = *token.As<LinearAttention>();
  InstructionWriter writer(instruction, symbols);
  std::string text;
  const auto for_row = [&](const Dim& length) {
    return RegionWriter(writer,
                        {kTokenTeamThreads, length.offset(), 1, true, true});
  };
  const auto add = [&](std::string_view name, const RegionWriter& row) {
    text += fmt::format(
        "  template <class Own> static void {}(const InstructionParams& p, "
        "Int64 batch, Int64 head, Own own) {{\n{}{}{}  }}\n",
        name, row.Definitions(), writer.TakeSizes(), row.row_code());
  };
  for (size_t i = 0; i < op.state_operand(); ++i) {
    const Type& type = region.type(token.operands[i]);
    RegionWriter row = for_row(type.rank() == 4 ? type.shape[3] : 1);
    Coordinates head = {"batch", "head"};
    if (type.rank() == 4) head.emplace_back("0LL");
    row.WriteRow(token.operands[i], head, "own(x, Widen(chunk[0]));");
    add(op.has_beta() && i == op.beta_operand()
            ? "Beta"
            : std::array{"Query", "Key", "Value", "Decay"}[i],
        row);
  }
  const View& output = instruction.output;
  RegionWriter row = for_row(output.shape.back());
  row.Bind(fused.recurrence, {"own[x]", true});
  Coordinates at = writer.Split(
      {output.shape.begin(), output.shape.end() - 1},
      fmt::format("(batch * {} + head)", token.types[0].shape[1].offset()));
  Coordinates element = at;
  element.emplace_back("x");
  row.WriteRow(region.results[0], at,
               fmt::format("chunk.Store(&{});", writer.Output(0, element)));
  add("Finish", row);
  text += "  static void PrefetchInputs(const InstructionParams& p, int i) {\n";
  for (size_t i = 0; i < instruction.inputs.size(); ++i) {
    constexpr int64_t kMostBytes = 256 << 10;
    const View& view = instruction.inputs[i];
    Dim last = 0;
    for (int axis = 0; axis < view.rank(); ++axis)
      last = last + (view.shape[axis] - 1) * view.strides[axis];
    const Dim bytes = last * SizeOf(view.dtype);
    if (!bytes.is_constant() || !view.offset.is_constant() ||
        !Range{0, kMostBytes}.Contains(bytes.offset()))
      continue;
    text += fmt::format(
        "  if (i <= {}) Prefetch(static_cast<const char*>(p.inputs[{}]) + "
        "128 * i);\n",
        bytes.offset() / 128, i);
  }
  text += "  }\n";
  return text;
}

KernelSource AdvanceSource(const std::vector<int64_t>& positions) {
  std::string body;
  for (const int64_t position : positions)
    body += fmt::format("  p.sizes[{}] += 1;\n", position);
  return InstructionKernel(body, 1);
}

}  // namespace graft::cuda
