// Lowers the region of each fused step onto that step's own views.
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
  for (Step& step : inner.steps) {
    step.output.buffer = buffers[step.output.buffer];
    for (View& view : step.inputs) view.buffer = buffers[view.buffer];
    program.steps.push_back(std::move(step));
  }
  return absl::OkStatus();
}

absl::Status AddAppend(const Step& step, const FusedRegion& fused,
                       Program& program) {
  const auto operands =
      step.inputs.begin() + std::ssize(fused.region.parameters());
  Step attention{
      fused.attention, step.label, {operands, step.inputs.end()}, step.output};
  View& query = attention.inputs[0];
  query.buffer = static_cast<int>(program.buffers.size());
  program.buffers.push_back(
      {.bytes = ElementCount(query.shape).offset() * SizeOf(query.dtype)});
  GRAFT_RETURN_IF_ERROR(AddRegion(
      fused.region, {step.inputs.begin(), operands},
      std::array{query, step.more_outputs[0], step.more_outputs[1]}, program));
  program.steps.push_back(std::move(attention));
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Program> ExpandRegions(Program program) {
  for (Step& step : std::exchange(program.steps, {})) {
    const auto* fused = std::get_if<FusedRegion>(&step.op);
    if (fused == nullptr) {
      program.steps.push_back(std::move(step));
    } else if (fused->kind == Fused::Kind::kAppend) {
      GRAFT_RETURN_IF_ERROR(AddAppend(step, *fused, program));
    } else {
      GRAFT_RETURN_IF_ERROR(
          AddRegion(fused->region, step.inputs, step.Outputs(), program));
    }
  }
  GRAFT_RETURN_IF_ERROR(PlanMemory(program));
  return program;
}

}  // namespace graft
