// Lowers the region of each fused instruction onto that instruction's own
// views.
#include "graft/ir/row_chain.h"
#include "graft/ir/support/status.h"
#include "graft/lowering/lowering.h"
#include "graft/lowering/memory_plan.h"

namespace graft {
namespace {

// `inputs` and `outputs` are those of the region.
absl::Status AddRegion(const Region& region, std::span<const View> inputs,
                       std::span<const View> outputs, Program& program) {
  // The program's buffer for each of the region's.
  std::vector<int> buffers;
  LoweringOptions options{.live = program.live};
  for (const auto& [views, placements] :
       {std::pair(inputs, &options.inputs), {outputs, &options.outputs}}) {
    for (const View& view : views) {
      placements->push_back(
          {static_cast<int>(buffers.size()), view.offset, view.strides});
      buffers.push_back(view.buffer);
    }
  }
  GRAFT_ASSIGN_OR_RETURN(Program inner,
                         Lower({region, {}, program.symbols}, options));
  while (buffers.size() < inner.buffers.size()) {
    program.buffers.push_back(std::move(inner.buffers[buffers.size()]));
    buffers.push_back(static_cast<int>(program.buffers.size() - 1));
  }
  for (Instruction& instruction : inner.instructions) {
    instruction.output.buffer = buffers[instruction.output.buffer];
    for (View& view : instruction.inputs) view.buffer = buffers[view.buffer];
    program.instructions.push_back(std::move(instruction));
  }
  return absl::OkStatus();
}

absl::Status AddAppend(const Instruction& instruction, const FusedRegion& fused,
                       Program& program) {
  Instruction attention = AttentionOfAppend(instruction);
  const auto in_scratch = [&](View& view) {
    view.buffer = static_cast<int>(program.buffers.size());
    program.buffers.push_back(
        {.bytes = (ElementCount(view.shape) * SizeOf(view.dtype))
                      .Bounds(program.symbols)
                      .max});
    return view;
  };
  std::vector<View> results = instruction.Outputs();
  results[0] = in_scratch(attention.inputs[0]);
  if (const auto* packed = std::get_if<VarlenAttention>(&attention.op)) {
    for (const VarlenInput input : {VarlenInput::kKey, VarlenInput::kValue})
      results.push_back(in_scratch(*packed->Find(input, attention.inputs)));
  }
  GRAFT_RETURN_IF_ERROR(AddRegion(
      fused.region,
      std::span(instruction.inputs).first(fused.region.parameters().size()),
      results, program));
  program.instructions.push_back(std::move(attention));
  return absl::OkStatus();
}

}  // namespace

bool HasRowChain(const Instruction& instruction) {
  const auto* fused = std::get_if<FusedRegion>(&instruction.op);
  return fused != nullptr && fused->kind == Fused::Kind::kChain &&
         IsRowChain(fused->region);
}

absl::StatusOr<Program> ExpandRegions(Program program) {
  for (Instruction& instruction : std::exchange(program.instructions, {})) {
    const auto* fused = std::get_if<FusedRegion>(&instruction.op);
    if (fused == nullptr || fused->product || HasRowChain(instruction)) {
      program.instructions.push_back(std::move(instruction));
    } else if (fused->kind == Fused::Kind::kAppend) {
      GRAFT_RETURN_IF_ERROR(AddAppend(instruction, *fused, program));
    } else {
      GRAFT_RETURN_IF_ERROR(AddRegion(fused->region, instruction.inputs,
                                      instruction.Outputs(), program));
    }
  }
  GRAFT_RETURN_IF_ERROR(PlanMemory(program));
  return program;
}

}  // namespace graft
