#include "graft/backends/cuda/plan/launcher.h"

namespace graft::cuda {

int64_t Bound(const Dim& dim, const Program& program,
              const SymbolValues& sizes) {
  if (program.live.empty()) return dim.Evaluate(sizes).value_or(0);
  SymbolRanges ranges = program.symbols;
  for (const auto& [name, value] : sizes) {
    if (!program.live.contains(name)) ranges[name] = {value, value};
  }
  return dim.Bounds(ranges).max;
}

InstructionParams ParamsOf(const Instruction& instruction, size_t inputs,
                           const LaunchContext& context,
                           const ReadAhead& ahead) {
  static_assert(kMaxFusedInputs <= kMaxInstructionInputs &&
                kMaxFusedOutputs <= kMaxInstructionOutputs);
  const auto address = [&](const View& view) {
    return TensorRef{context.buffers[view.buffer], view.dtype}.At(
        view.offset.offset());
  };
  InstructionParams params{.outputs = {address(instruction.output)},
                           .sizes = context.sizes,
                           .fault = context.fault,
                           .workspace = context.workspace,
                           .instruction = context.instruction,
                           .ahead_bytes = ahead.bytes};
  if (ahead.bytes > 0)
    std::ranges::transform(ahead.starts, params.ahead, address);
  std::transform(instruction.inputs.begin(),
                 instruction.inputs.begin() + inputs, params.inputs, address);
  std::transform(instruction.more_outputs.begin(),
                 instruction.more_outputs.end(), params.outputs + 1, address);
  return params;
}

}  // namespace graft::cuda
