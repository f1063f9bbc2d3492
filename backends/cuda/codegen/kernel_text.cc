#include "graft/backends/cuda/codegen/kernel_text.h"

#include <bit>

#include "graft/backends/cuda/codegen/instruction_writer.h"
#include "graft/ir/support/status.h"

namespace graft::cuda {

void ConfigText::AddTypes(Members<DType> types) {
  for (const auto& [name, dtype] : types)
    text_ += fmt::format("  using {} = {};\n", name, DeviceType(dtype));
}

void ConfigText::AddIntegers(Members<int64_t> integers) {
  for (const auto& [name, value] : integers)
    text_ += fmt::format("  static constexpr int k{} = {};\n", name, value);
}

void ConfigText::AddFlags(Members<bool> flags) {
  for (const auto& [name, value] : flags)
    text_ += fmt::format("  static constexpr bool k{} = {};\n", name, value);
}

KernelSource EntrySource(const Entry& entry, const ConfigText& config) {
  return {fmt::format(
              "#include \"graft/backends/cuda/{}.cuh\"\n"
              "using namespace graft;\nusing namespace graft::cuda;\n"
              "struct Config {{\n{}}};\n"
              "extern \"C\" __global__ void __launch_bounds__({}, {}){}\n"
              "kernel(const __grid_constant__ {} launch) {{ {}(launch); }}\n",
              entry.header, config.text(), entry.threads, entry.resident,
              entry.cluster > 1
                  ? fmt::format(" __cluster_dims__({})", entry.cluster)
                  : "",
              entry.launch, entry.function),
          entry.threads, entry.shared_bytes};
}

int CopyBytes(const attention::Strided& tensor, DType dtype, int width) {
  const int64_t size = SizeOf(dtype);
  if (tensor.channel != 1) return static_cast<int>(size);
  const auto instructions = static_cast<uint64_t>(
      (tensor.batch | tensor.head | tensor.token | width) * size);
  return 1 << std::countr_zero(reinterpret_cast<uintptr_t>(tensor.data) |
                               instructions | 16);
}

}  // namespace graft::cuda
