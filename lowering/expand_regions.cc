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
  const auto operands =
      instruction.inputs.begin() + std::ssize(fused.region.parameters());
  Instruction attention{fused.attention,
                        instruction.label,
                        {operands, instruction.inputs.end()},
                        instruction.output};
  View& query = attention.inputs[0];
  query.buffer = static_cast<int>(program.buffers.size());
  program.buffers.push_back(
      {.bytes = ElementCount(query.shape).offset() * SizeOf(query.dtype)});
  GRAFT_RETURN_IF_ERROR(AddRegion(fused.region,
                                  {instruction.inputs.begin(), operands},
                                  std::array{query, instruction.more_outputs[0],
                                             instruction.more_outputs[1]},
                                  program));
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
