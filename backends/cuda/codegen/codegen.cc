#include "graft/backends/cuda/codegen/codegen.h"

#include <algorithm>
#include <bit>

#include "graft/backends/cuda/codegen/instruction_params.h"
#include "graft/backends/cuda/codegen/region_writer.h"
#include "graft/ir/support/status.h"

namespace graft::cuda {
namespace {

constexpr int kThreads = 256;

Dim RoundedUp(const Dim& a, int64_t b) { return FloorDiv(a + b - 1, b); }

class Generator {
 public:
  Generator(const Instruction& instruction, const SymbolRanges& symbols)
      : instruction_(instruction),
        out_(instruction.output),
        symbols_(symbols),
        writer_(instruction, symbols) {}

  GeneratedKernel operator()(const Reshape&) {
    const Coordinates at = BeginElements();
    const View& from = instruction_.inputs[0];
    Line("{} = {};", Output(at),
         Input(0, from.shape == out_.shape ? at : Split(from.shape, "i")));
    return EndElements();
  }

  GeneratedKernel operator()(const Size& op) {
    return Map([&](const Coordinates&) { return Number(op.value); });
  }
  GeneratedKernel operator()(const Iota&) {
    return Map([](const Coordinates&) { return "Int64(i)"; });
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
    Shape spread = instruction_.inputs[1].shape;
    const Dim length = replaces ? 1 : std::exchange(spread[op.axis], 1);
    BeginLoop(ElementCount(spread), "blockIdx.x * blockDim.x + threadIdx.x",
              "gridDim.x * blockDim.x");
    Coordinates at = Split(spread, "i");
    Coordinates first = at;
    first[op.axis] = "0LL";
    if (!replaces) at[op.axis] = "x";
    Line("for (Int64 x = 0; x < {}; ++x) {{", Number(length));
    Line("  const Int64 entry = Seek(p, {}, {}, true);", Input(0, at),
         Number(out_.shape[op.axis]));
    Line("  if (entry < 0) continue;");
    Line("  auto& target = (&{})[entry * {}];", Output(first),
         Number(out_.strides[op.axis]));
    Line("  target = {};",
         replaces ? Input(1, at)
                  : fmt::format("Narrow<{}>(fn::{}_of(Widen(target), {}))",
                                DeviceType(out_.dtype), Name(op.kind),
                                Widened(1, at)));
    Line("}}");
    return End(kThreads, RoundedUp(ElementCount(spread), kThreads));
  }

  GeneratedKernel operator()(const TopK& op) {
    return Rows(op.kName, RowThreads(), Number(op.count) + ",");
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
    for (const Node& node : op.region.nodes) {
      if (const auto* reduce = node.As<Reduce>())
        return ChainByRows(
            op.region,
            op.region.type(node.operands[0]).shape[reduce->axis].offset());
    }
    RegionWriter region(writer_);
    const Coordinates at = BeginElements();
    const std::string value =
        region.Element(op.region.results[0], RegionWriter::PlaceOf(at)).text;
    Line("{{\n{}{}  {} }}", region.Definitions(), region.row_code(),
         Store(at, value));
    return EndElements();
  }

  GeneratedKernel operator()(const MatMul&) {
    const Shape batch(out_.shape.begin(), out_.shape.end() - 2);
    const Dim& m = out_.shape.end()[-2];
    const Dim& n = out_.shape.back();
    const Dim tiles = RoundedUp(m, kProductTile) * RoundedUp(n, kProductTile);
    BeginLoop(ElementCount(batch) * tiles, "blockIdx.x", "gridDim.x");
    Line("const Index tiles = {};", Number(tiles));
    Coordinates at = Split(batch, "i / tiles");
    at.insert(at.end(), {"y", "x"});
    Line("MultiplyTile(i % tiles, {}, {}, {},", Number(m), Number(n),
         Number(instruction_.inputs[0].shape.back()));
    Line("    [&](Int64 y, Int64 x) {{ return {}; }},", Widened(0, at));
    Line("    [&](Int64 y, Int64 x) {{ return {}; }},", Widened(1, at));
    Line("    [&](Int64 y, Int64 x, auto value) {{ {} }});",
         Store(at, "value"));
    return End(kProductTile * kProductTile, ElementCount(batch) * tiles);
  }

  // These have kernels of their own.
  GeneratedKernel operator()(const Sample&) { return {}; }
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
    return fmt::format("Widen({})", Input(i, at));
  }
  std::string Output(const Coordinates& at) { return writer_.Output(0, at); }
  std::string Store(const Coordinates& at, const std::string& value) {
    return fmt::format("{} = Narrow<{}>({});", Output(at),
                       DeviceType(out_.dtype), value);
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

  template <class Value>
  GeneratedKernel Map(Value value) {
    const Coordinates at = BeginElements();
    Line("{}", Store(at, value(at)));
    return EndElements();
  }

  // About four elements a thread.
  int RowThreads() const {
    const int64_t length = std::clamp<int64_t>(
        instruction_.inputs[0].shape.back().Bounds(symbols_).max, 128, 4096);
    return static_cast<int>(std::bit_ceil(static_cast<uint64_t>(length)) / 4);
  }

  GeneratedKernel Rows(std::string_view name, int threads,
                       std::string_view arguments = "") {
    const Shape rows(out_.shape.begin(), out_.shape.end() - 1);
    BeginLoop(ElementCount(rows), "blockIdx.x", "gridDim.x");
    Coordinates at = Split(rows, "i");
    at.emplace_back("x");
    Line("row::{}_of({},{}", name, Number(instruction_.inputs[0].shape.back()),
         arguments);
    Line("    [&](Int64 x) {{ return {}; }},", Widened(0, at));
    Line("    [&](Int64 x, auto value) {{ {} }});", Store(at, "value"));
    return End(threads, ElementCount(rows));
  }

  // A block for each row, whose one element may be all there is of the result.
  GeneratedKernel ChainByRows(const Region& chain, int64_t length) {
    const Shape rows(out_.shape.begin(),
                     out_.shape.end() - !out_.shape.empty());
    const bool whole = !out_.shape.empty() && out_.shape.back() != 1;
    const int threads = static_cast<int>(
        std::bit_ceil(std::clamp<uint64_t>(length / 8, 32, 1024)));
    RegionWriter region(writer_, Team::For(threads, length, out_.dtype,
                                           {&out_, whole ? 1U : 0U}));
    BeginLoop(ElementCount(rows), "blockIdx.x", "gridDim.x");
    const Coordinates row = Split(rows, "i");
    Coordinates at = row;
    at.resize(out_.shape.size(), whole ? "x" : "0LL");
    std::string store;
    if (whole) {
      region.WriteRow(chain.results[0], row,
                      fmt::format("chunk.Store(&{});", Output(at)));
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
    RegionWriter row(writer, Team::For(32, type.shape[3].offset(), type.dtype,
                                       std::span(instruction.more_outputs)
                                           .subspan(i / 2, i == 0 ? 0 : 1)));
    const Coordinates head = {"batch", "head", "0LL"};
    row.WriteRow(
        region.results[i], head,
        i == 0 ? "store(x, chunk);"
               : fmt::format("chunk.Store(&{});",
                             writer.Output(i, {"batch", "head", "0LL", "x"})));
    text += fmt::format(
        "  {}(const InstructionParams& p, Int64 batch, Int64 head{}) "
        "{{\n{}{}{}  }}\n",
        std::array{"template <class Store> static void Query",
                   "static void AppendKey", "static void AppendValue"}[i],
        i == 0 ? ", Store store" : "", row.Definitions(), writer.TakeSizes(),
        row.row_code());
  }
  return text;
}

KernelSource AdvanceSource(int64_t position, int64_t step) {
  return InstructionKernel(
      fmt::format("  p.sizes[{}] += {};\n", position, step), 1);
}

}  // namespace graft::cuda
