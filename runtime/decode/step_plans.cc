#include "graft/runtime/decode/step_plans.h"

#include "graft/ir/support/status.h"
#include "graft/passes/decoder/invariance.h"

namespace graft {

absl::StatusOr<StepPlans> MakeStepPlans(StepGraph step, int64_t chunk,
                                        const DecoderOptions& options,
                                        const std::vector<Buffer>& buffers,
                                        Device& device) {
  const Phase prompt{kPromptPhase, {{kNewSymbol, {1, chunk}}}};
  Phase decode{kDecodePhase, {{kNewSymbol, {1, 1}}, {kLastSymbol, {1, 1}}}};
  const bool reads_later = step.graph.symbols.contains(kLaterSymbol);
  if (reads_later) decode.ranges[kLaterSymbol] = {0, 0};
  const bool has_prompt = chunk > 1 || reads_later;
  Pipeline pipeline = PipelineFor(
      device.info(),
      {.arm = options.arm,
       .phases = has_prompt ? std::vector{prompt, decode} : std::vector{decode},
       .fusions = options.fusions},
      options.observer);
  pipeline.sliced_result = 0;
  pipeline.expose_overflow = step.may_overflow;
  StepPlans plans;
  GRAFT_ASSIGN_OR_RETURN(plans.remarks, pipeline.Optimise(step.graph));
  DropLogitsReshapes(step);
  const auto plan_for =
      [&](const Phase& phase) -> absl::StatusOr<std::unique_ptr<Plan>> {
    GRAFT_ASSIGN_OR_RETURN(
        const Specialised planned,
        In(phase.name, pipeline.Specialise(step.graph, phase)));
    GRAFT_ASSIGN_OR_RETURN(
        std::unique_ptr<Plan> plan,
        In(phase.name, Plan::Create(planned, step.layout, buffers, device)));
    AmendRemarks(plan->replacements(), phase.name, plans.remarks);
    return plan;
  };
  if (has_prompt) {
    GRAFT_ASSIGN_OR_RETURN(plans.prompt, plan_for(prompt));
  }
  GRAFT_RETURN_IF_ERROR(AddPick(step));
  if (step.cache != CacheKind::kAbsent) step.layout.live = {kPastSymbol};
  GRAFT_ASSIGN_OR_RETURN(plans.decode, plan_for(decode));
  return plans;
}

absl::StatusOr<std::unique_ptr<Plan>> MakePickPlan(
    const StepGraph& step, const std::vector<Buffer>& buffers, Device& device) {
  GRAFT_ASSIGN_OR_RETURN(const StepGraph pick, MakePickGraph(step));
  GRAFT_ASSIGN_OR_RETURN(
      const Specialised picking,
      PipelineFor(device.info(), {.fusions = {}}).Specialise(pick.graph, {}));
  return Plan::Create(picking, pick.layout, buffers, device);
}

}  // namespace graft
