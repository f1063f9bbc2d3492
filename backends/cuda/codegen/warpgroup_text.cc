#include "graft/backends/cuda/codegen/warpgroup_text.h"

#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"

namespace graft::cuda {
namespace {

// An instruction names each register of its accumulator, which no template can
// do. `rest` is the instruction's other operands, numbered from {0} on.
std::string ProductSource(std::string_view name, std::string_view parameters,
                          DType dtype, int columns, std::string_view rest,
                          std::string_view inputs) {
  const int count = columns / 2;
  std::vector<std::string> registers;
  std::vector<std::string> outputs;
  for (int i = 0; i < count; ++i) {
    registers.push_back(fmt::format("%{}", i));
    outputs.push_back(fmt::format("\"+f\"(c[{}][{}])", i / 4, i % 4));
  }
  return fmt::format(
      "  static void {0}(float (&c)[{1}][4], {2}) {{\n"
      "    asm volatile(\"{{ .reg .pred adds; setp.ne.u32 adds, %{3}, 0; "
      "wgmma.mma_async.sync.aligned.m64n{4}k16.f32.{5}.{5} {{{6}}}, {7}; }}\"\n"
      "        : {8} : {9});\n  }}\n",
      name, columns / 8, parameters, count, columns, Name(dtype),
      Join(registers, ", "),
      fmt::format(fmt::runtime(rest), count + 1, count + 2, count + 3,
                  count + 4, count + 5),
      Join(outputs, ", "), inputs);
}

std::string FromRegisters(std::string_view name, DType dtype, int columns,
                          bool transposes) {
  return ProductSource(
      name, "const uint4& a, UInt64 b, bool adds", dtype, columns,
      std::string("{{%{0}, %{1}, %{2}, %{3}}}, %{4}, adds, 1, 1, ") +
          (transposes ? "1" : "0"),
      R"("r"(unsigned{adds}), "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b))");
}

}  // namespace

std::string KeyProductSource(DType dtype, int keys) {
  return ProductSource("MultiplyKeys", "UInt64 a, UInt64 b, bool adds", dtype,
                       keys, "%{0}, %{1}, adds, 1, 1, 0, 0",
                       R"("r"(unsigned{adds}), "l"(a), "l"(b))");
}

std::string ValueProductSource(DType dtype, int channels) {
  return FromRegisters("MultiplyValues", dtype, channels, true);
}

std::string RowProductSource(DType dtype, int rows) {
  return FromRegisters("MultiplyRows", dtype, rows, false);
}

}  // namespace graft::cuda
