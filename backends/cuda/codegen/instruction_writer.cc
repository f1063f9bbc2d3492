#include "graft/backends/cuda/codegen/instruction_writer.h"

#include <algorithm>

#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"

namespace graft::cuda {
namespace {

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

}  // namespace

std::string_view DeviceType(DType dtype) {
  constexpr std::array kNames = {
      "Bool8", "Int8",   "int",   "Int64", "Float8", "Float16",  "BFloat16",
      "float", "double", "UInt8", "Int16", "UInt16", "unsigned", "UInt64"};
  static_assert(kNames.size() == kDTypeTraits.size());
  return kNames[static_cast<size_t>(dtype)];
}

std::string ApplySource(Fn fn, const std::vector<std::string>& operands) {
  return fmt::format("fn::{}_of({})", Name(fn), Join(operands, ", "));
}

std::string InstructionWriter::Number(const Dim& dim) {
  const auto atom_code = [&](const Dim::Atom& atom) {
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
  };
  return dim.Interpret<Code>(atom_code).text;
}

Coordinates InstructionWriter::Split(const Shape& shape,
                                     const std::string& position) {
  Coordinates at(shape.size(), "0LL");
  const auto outermost =
      std::find_if(shape.begin(), shape.end(),
                   [](const Dim& extent) { return extent != 1; }) -
      shape.begin();
  std::string rest = fmt::format("Index({})", position);
  for (auto axis = std::ssize(shape); axis-- > outermost;) {
    if (shape[axis] == 1) continue;
    const std::string extent = fmt::format("Index({})", Number(shape[axis]));
    at[axis] = fmt::format("Int64({}{})", rest,
                           axis == outermost ? "" : " % " + extent);
    rest += " / " + extent;
  }
  return at;
}

std::string InstructionWriter::Offset(const Shape& strides,
                                      const Coordinates& at, const Dim& first) {
  Code offset(Number(first));
  for (size_t axis = 0; axis < at.size(); ++axis) {
    if (at[axis] != "0LL")
      offset = offset + Code(at[axis]) * Code(Number(strides[axis]));
  }
  return offset.text;
}

std::string InstructionWriter::Input(size_t i, const Coordinates& at) {
  const View& view = instruction_.inputs[i];
  return fmt::format(
      "static_cast<const {}*>(p.inputs[{}])[{}]", DeviceType(view.dtype), i,
      Offset(view.strides, at, view.offset - view.offset.offset()));
}

std::string InstructionWriter::Read(size_t i, const Coordinates& at,
                                    const std::string& further) {
  const auto element = [&](const Coordinates& place) {
    return further.empty() ? Input(i, place)
                           : fmt::format("(&{})[{}]", Input(i, place), further);
  };
  const auto along = std::ranges::find(at, kInChunk);
  if (along == at.end() || std::ranges::count_if(at, VariesInChunk) != 1)
    return element(at);
  const View view = instruction_.inputs[i].WithAxisLast(along - at.begin());
  if (view.VectorWidth() < std::min(chunk_width_, 16 / SizeOf(view.dtype)))
    return element(at);
  Coordinates first = at;
  first[along - at.begin()] = "first";
  chunks_ += fmt::format("  Chunk<{}, {}> chunk{};\n", DeviceType(view.dtype),
                         chunk_width_, chunk_count_);
  return fmt::format("chunk{}.Fetch(&{}, x)", chunk_count_++, element(first));
}

std::string InstructionWriter::Output(size_t i, const Coordinates& at) {
  const View& view =
      i == 0 ? instruction_.output : instruction_.more_outputs[i - 1];
  return fmt::format(
      "static_cast<{}*>(p.outputs[{}])[{}]", DeviceType(view.dtype), i,
      Offset(view.strides, at, view.offset - view.offset.offset()));
}

std::string InstructionWriter::IndexType(const Dim& count) const {
  // Division is several times faster in 32 bits.
  return fmt::format(
      "  using Index [[maybe_unused]] = {};\n",
      count.Bounds(symbols_).max <= INT32_MAX ? "unsigned" : "UInt64");
}

std::string InstructionWriter::TakeSizes() {
  std::string text;
  for (const int64_t position : std::exchange(used_, {}))
    text += fmt::format("  [[maybe_unused]] const Int64 s{0} = p.sizes[{0}];\n",
                        position);
  return text;
}

KernelSource InstructionKernel(const std::string& body, int threads) {
  return {fmt::format("#include \"graft/backends/cuda/codegen/generated.cuh\"\n"
                      "using namespace graft;\nusing namespace graft::cuda;\n"
                      "extern \"C\" __global__ void __launch_bounds__({}) "
                      "kernel(const __grid_constant__ InstructionParams p) {{\n"
                      "  AwaitPreviousKernel();\n{}}}\n",
                      threads, body),
          threads};
}

}  // namespace graft::cuda
