#include "graft/runtime/decode/step_plans.h"

#include "graft/ir/support/status.h"
#include "graft/runtime/decode/pick_graph.h"

namespace graft {
namespace {

// A step's graph on its way to a plan for each of its phases.
class StepCompiler {
 public:
  StepCompiler(StepGraph& step, std::vector<Phase> phases,
               const DecoderOptions& options, Device& device)
      : step_(step),
        device_(device),
        pipeline_(PipelineFor(device.info(),
                              {.arm = options.arm,
                               .phases = std::move(phases),
                               .fusions = options.fusions},
                              options.observer)) {
    pipeline_.sliced_result = 0;
    pipeline_.expose_overflow = step.may_overflow;
  }

  absl::Status Optimise() {
    GRAFT_ASSIGN_OR_RETURN(remarks_, pipeline_.Optimise(step_.graph));
    DropLogitsReshapes(step_);
    return absl::OkStatus();
  }

  absl::StatusOr<std::unique_ptr<PlacedPlan>> PlanFor(
      const Phase& phase, const std::vector<Buffer>& buffers) {
    GRAFT_ASSIGN_OR_RETURN(
        std::unique_ptr<PlacedPlan> plan,
        In(phase.name, PlacedPlan::Create(pipeline_, step_.graph, phase,
                                          step_.layout, buffers, device_)));
    AmendRemarks(plan->plan().replacements(), phase.name, remarks_);
    return plan;
  }

  const std::vector<Remark>& remarks() const { return remarks_; }

 private:
  StepGraph& step_;
  Device& device_;
  Pipeline pipeline_;
  std::vector<Remark> remarks_;
};

}  // namespace

absl::StatusOr<StepPlans> MakeStepPlans(StepGraph step, int64_t chunk,
                                        const DecoderOptions& options,
                                        const std::vector<Buffer>& buffers,
                                        Device& device) {
  const Phase prompt{kPromptPhase, {{kNewSymbol, {1, chunk}}}};
  Phase decode{kDecodePhase, {{kNewSymbol, {1, 1}}, {kLastSymbol, {1, 1}}}};
  const bool reads_later = step.graph.symbols.contains(kLaterSymbol);
  if (reads_later) decode.ranges[kLaterSymbol] = {0, 0};
  const bool has_prompt = chunk > 1 || reads_later;
  StepCompiler compiler(
      step, has_prompt ? std::vector{prompt, decode} : std::vector{decode},
      options, device);
  GRAFT_RETURN_IF_ERROR(compiler.Optimise());
  StepPlans plans{.chunk = chunk};
  if (has_prompt) {
    GRAFT_ASSIGN_OR_RETURN(plans.prompt, compiler.PlanFor(prompt, buffers));
  }
  GRAFT_RETURN_IF_ERROR(AddPick(step));
  step.layout.live = step.Live();
  GRAFT_ASSIGN_OR_RETURN(plans.decode, compiler.PlanFor(decode, buffers));
  plans.remarks = compiler.remarks();
  return plans;
}

absl::Status AddPromptPlan(StepGraph step, int64_t chunk,
                           const DecoderOptions& options,
                           const std::vector<Buffer>& buffers, Device& device,
                           StepPlans& plans) {
  const Phase prompt{kPromptPhase, {{kNewSymbol, {1, chunk}}}};
  StepCompiler compiler(step, {prompt}, options, device);
  GRAFT_RETURN_IF_ERROR(compiler.Optimise());
  GRAFT_ASSIGN_OR_RETURN(plans.prompt, compiler.PlanFor(prompt, buffers));
  plans.chunk = chunk;
  // Both graphs have the same sites, in the same order.
  const std::vector<Remark>& remarks = compiler.remarks();
  for (size_t i = 0; i < std::min(remarks.size(), plans.remarks.size()); ++i) {
    std::vector<PhaseOutcome>& phases = plans.remarks[i].phases;
    phases.insert(phases.begin(), remarks[i].phases[0]);
  }
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<PlacedPlan>> MakeOpeningPlan(
    StepGraph step, int64_t columns, const DecoderOptions& options,
    const std::vector<Buffer>& buffers, Device& device) {
  const Phase phase{kPromptPhase, {{kPastSymbol, {0, columns - 1}}}};
  StepCompiler compiler(step, {phase}, options, device);
  GRAFT_RETURN_IF_ERROR(compiler.Optimise());
  return compiler.PlanFor(phase, buffers);
}

absl::StatusOr<std::unique_ptr<Plan>> MakePickPlan(
    const StepGraph& pick, const std::vector<Buffer>& buffers, Device& device) {
  GRAFT_ASSIGN_OR_RETURN(const Specialised picking,
                         PipelineFor(device.info()).Specialise(pick.graph, {}));
  return Plan::Create(picking, pick.layout, buffers, device);
}

}  // namespace graft
