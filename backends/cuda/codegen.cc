#include "graft/backends/cuda/codegen.h"

#include <algorithm>
#include <bit>
#include <set>

#include "graft/backends/cuda/kernels/step_params.h"
#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"

namespace graft::cuda {
namespace {

constexpr int kThreads = 256;

// An integer expression in C++.
struct Code {
  explicit Code(int64_t value) : text(fmt::format("{}LL", value)) {}
  explicit Code(std::string source) : text(std::move(source)) {}

  Code operator+(const Code& other) const {
    if (text == "0LL" || other.text == "0LL")
      return text == "0LL" ? other : *this;
    return Code(fmt::format("({} + {})", text, other.text));
  }
  Code operator*(const Code& other) const {
    if (text == "0LL" || other.text == "1LL") return *this;
    if (text == "1LL" || other.text == "0LL") return other;
    return Code(fmt::format("{} * {}", text, other.text));
  }

  std::string text;
};

using Coordinates = std::vector<std::string>;

KernelSource Wrap(const std::string& body, int threads) {
  return {fmt::format("#include \"graft/backends/cuda/kernels/step.cuh\"\n"
                      "using namespace graft;\nusing namespace graft::cuda;\n"
                      "extern \"C\" __global__ void __launch_bounds__({}) "
                      "kernel(const __grid_constant__ StepParams p) {{\n{}}}\n",
                      threads, body),
          threads};
}

Dim RoundedUp(const Dim& a, int64_t b) { return FloorDiv(a + b - 1, b); }

class Generator {
 public:
  Generator(const Step& step, const SymbolRanges& symbols)
      : step_(step), out_(step.output), symbols_(symbols) {}

  GeneratedKernel operator()(const Reshape&) {
    const Coordinates at = BeginElements();
    const View& from = step_.inputs[0];
    Line("{} = {};", Output(at),
         Input(0, from.shape == out_.shape ? at : Split(from.shape, "i", "j")));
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
      operands.reserve(step_.inputs.size());
      for (size_t i = 0; i < step_.inputs.size(); ++i)
        operands.push_back(Widened(i, at));
      return ApplySource(op.fn, operands);
    });
  }

  GeneratedKernel operator()(const Gather& op) {
    const Coordinates at = BeginElements();
    const View& axes = step_.inputs[1];
    Line("Int64 offset = 0;");
    Line("bool found = true;");
    for (int axis = 0; axis < axes.rank(); ++axis) {
      Line("found = found && Seek(p, {}, {}, {}, {}, offset);",
           Input(2 + axis, at), Number(axes.shape[axis]),
           Number(axes.strides[axis]), op.wrap);
    }
    Line("{} = found ? (&{})[offset] : {}();", Output(at), Input(0, at),
         DeviceType(out_.dtype));
    return EndElements();
  }

  // Updates that combine go in their order, on one thread for each line.
  GeneratedKernel operator()(const Scatter& op) {
    const bool replaces = op.kind == ScatterKind::kReplace;
    Shape spread = step_.inputs[1].shape;
    const Dim length = replaces ? 1 : std::exchange(spread[op.axis], 1);
    BeginLoop(ElementCount(spread), "blockIdx.x * blockDim.x + threadIdx.x",
              "gridDim.x * blockDim.x");
    Coordinates at = Split(spread, "i", "i");
    Coordinates first = at;
    first[op.axis] = "0LL";
    if (!replaces) at[op.axis] = "x";
    Line("for (Int64 x = 0; x < {}; ++x) {{", Number(length));
    Line("  Int64 offset = 0;");
    Line("  if (!Seek(p, {}, {}, {}, true, offset)) continue;", Input(0, at),
         Number(out_.shape[op.axis]), Number(out_.strides[op.axis]));
    Line("  auto& target = (&{})[offset];", Output(first));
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

  GeneratedKernel operator()(const MatMul&) {
    const Shape batch(out_.shape.begin(), out_.shape.end() - 2);
    const Dim& m = out_.shape.end()[-2];
    const Dim& n = out_.shape.back();
    const Dim tiles = RoundedUp(m, kProductTile) * RoundedUp(n, kProductTile);
    BeginLoop(ElementCount(batch) * tiles, "blockIdx.x", "gridDim.x");
    Line("const Index tiles = {};", Number(tiles));
    Coordinates at = Split(batch, "i / tiles", "b");
    at.insert(at.end(), {"y", "x"});
    Line("MultiplyTile(i % tiles, {}, {}, {},", Number(m), Number(n),
         Number(step_.inputs[0].shape.back()));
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

  Code ToCode(const Dim& dim) {
    return dim.Interpret<Code>([&](const Dim::Atom& atom) {
      if (atom.kind == Dim::AtomKind::kSymbol) {
        const int64_t position =
            std::distance(symbols_.begin(), symbols_.find(atom.name));
        used_.insert(position);
        return Code(fmt::format("s{}", position));
      }
      const char* function = atom.kind == Dim::AtomKind::kFloorDiv ? "FloorDiv"
                             : atom.kind == Dim::AtomKind::kMin    ? "min"
                                                                   : "max";
      return Code(fmt::format("{}({}, {})", function, Number(atom.args[0]),
                              Number(atom.args[1])));
    });
  }

  std::string Number(const Dim& dim) { return ToCode(dim).text; }

  // Declares the coordinates of a row-major position.
  Coordinates Split(const Shape& shape, const std::string& position,
                    const std::string& prefix) {
    Coordinates at(shape.size(), "0LL");
    const auto outermost =
        std::find_if(shape.begin(), shape.end(),
                     [](const Dim& extent) { return extent != 1; }) -
        shape.begin();
    std::string rest = position;
    for (auto axis = std::ssize(shape); axis-- > outermost;) {
      if (shape[axis] == 1) continue;
      at[axis] = fmt::format("{}{}", prefix, axis);
      const std::string extent = fmt::format("Index({})", Number(shape[axis]));
      Line("const Int64 {} = {}{};", at[axis], rest,
           axis == outermost ? "" : " % " + extent);
      rest += " / " + extent;
    }
    return at;
  }

  std::string Element(const View& view, const std::string& pointer,
                      const Coordinates& at) {
    Code offset = ToCode(view.offset - view.offset.offset());
    for (size_t axis = 0; axis < at.size(); ++axis)
      offset = offset + Code(at[axis]) * ToCode(view.strides[axis]);
    return fmt::format("{}[{}]", pointer, offset.text);
  }

  std::string Input(size_t i, const Coordinates& at) {
    const View& view = step_.inputs[i];
    return Element(view,
                   fmt::format("static_cast<const {}*>(p.inputs[{}])",
                               DeviceType(view.dtype), i),
                   at);
  }
  std::string Widened(size_t i, const Coordinates& at) {
    return fmt::format("Widen({})", Input(i, at));
  }
  std::string Output(const Coordinates& at) {
    return Element(
        out_, fmt::format("static_cast<{}*>(p.output)", DeviceType(out_.dtype)),
        at);
  }
  std::string Store(const Coordinates& at, const std::string& value) {
    return fmt::format("{} = Narrow<{}>({});", Output(at),
                       DeviceType(out_.dtype), value);
  }

  void BeginLoop(const Dim& count, std::string_view first,
                 std::string_view stride) {
    // Division is several times faster in 32 bits.
    Line("using Index = {};",
         count.Bounds(symbols_).max <= INT32_MAX ? "unsigned" : "UInt64");
    if (step_.commits) Line("if (p.fault->step != 0) return;");
    Line("for (Index i = {}; i < Index({}); i += {}) {{", first, Number(count),
         stride);
  }

  GeneratedKernel End(int threads, const Dim& blocks) {
    Line("}}");
    std::string sizes;
    for (const int64_t position : used_)
      sizes += fmt::format("  const Int64 s{0} = p.sizes[{0}];\n", position);
    return {Wrap(sizes + body_, threads), blocks};
  }

  Coordinates BeginElements() {
    BeginLoop(ElementCount(out_.shape), "blockIdx.x * blockDim.x + threadIdx.x",
              "gridDim.x * blockDim.x");
    return Split(out_.shape, "i", "i");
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
        step_.inputs[0].shape.back().Bounds(symbols_).max, 128, 4096);
    return static_cast<int>(std::bit_ceil(static_cast<uint64_t>(length)) / 4);
  }

  GeneratedKernel Rows(std::string_view name, int threads,
                       std::string_view arguments = "") {
    const Shape rows(out_.shape.begin(), out_.shape.end() - 1);
    BeginLoop(ElementCount(rows), "blockIdx.x", "gridDim.x");
    Coordinates at = Split(rows, "i", "i");
    at.emplace_back("x");
    Line("row::{}_of({},{}", name, Number(step_.inputs[0].shape.back()),
         arguments);
    Line("    [&](Int64 x) {{ return {}; }},", Widened(0, at));
    Line("    [&](Int64 x, auto value) {{ {} }});", Store(at, "value"));
    return End(threads, ElementCount(rows));
  }

  const Step& step_;
  const View& out_;
  const SymbolRanges& symbols_;
  std::string body_;
  std::set<int64_t> used_;
};

}  // namespace

std::string_view DeviceType(DType dtype) {
  return std::array{
      "Bool8",   "Int8",     "int",   "Int64", "Float8",
      "Float16", "BFloat16", "float", "double"}[static_cast<size_t>(dtype)];
}

std::string ApplySource(Fn fn, const std::vector<std::string>& operands) {
  return fmt::format("fn::{}_of({})", Name(fn), Join(operands, ", "));
}

GeneratedKernel Generate(const Step& step, const SymbolRanges& symbols) {
  Generator generator(step, symbols);
  return std::visit(generator, step.op);
}

KernelSource AdvanceSource(int64_t position, int64_t step) {
  return Wrap(fmt::format("  p.sizes[{}] += {};\n", position, step), 1);
}

}  // namespace graft::cuda
