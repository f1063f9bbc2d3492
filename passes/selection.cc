#include "graft/passes/selection.h"

#include "graft/ir/support/status.h"
#include "graft/passes/cost.h"

namespace graft {

AttentionProblem ProblemOf(const Region& fused, const PhaseSizes& phase) {
  const Node& node = *FindAttention(fused);
  const std::vector<Type> operands = fused.types(node.operands);
  AttentionProblem problem;
  std::visit(
      [&](const auto& op) {
        if constexpr (requires { op.kernel; })
          problem = DescribeProblem(op, operands);
      },
      node.op);
  problem.ranges = phase.ranges;
  problem.typical = phase.typical;
  return problem;
}

ArmChoice ChoiceFor(const Branch& branch, const std::string& phase) {
  for (const ArmChoice& choice : branch.choices) {
    if (choice.phase == phase) return choice;
  }
  return branch.choices.empty() ? ArmChoice{} : branch.choices[0];
}

Selector::Selector(const Graph& graph, const FuseOptions& options)
    : graph_(graph), options_(options) {
  for (const Phase& phase :
       options.phases.empty() ? DefaultPhases(graph) : options.phases)
    phases_.emplace_back(graph, phase);
}

PhaseOutcome Selector::Decide(const Site& site, const PhaseSizes& phase) const {
  const auto* existing = graph_.body.nodes[site.root].As<Branch>();
  if (existing != nullptr && existing->backend != options_.backend) {
    return {phase.name,
            {Reason::kNoDevice,
             fmt::format("arm 1 is pinned to {}", Name(existing->backend)),
             "optimise the original model for this target"}};
  }
  if (existing == nullptr && options_.backend == Backend::kCpu &&
      options_.arm != ArmPolicy::kFused) {
    return {phase.name,
            {Reason::kNotRequested, "the CPU gets a fused arm only on request",
             "pass --arm fused"}};
  }
  const Admission admission = ChooseKernel(
      ProblemOf(site.fused, phase), options_.capability, options_.backend);
  PhaseOutcome outcome{phase.name, admission.decision, admission.kernel};
  if (!admission.decision.admitted()) return outcome;
  outcome.fused_us = admission.microseconds;
  outcome.decomposed_us =
      DecomposedCost(site.original, phase.typical, admission.device);
  const auto select = [&](int64_t arm, std::string why) {
    outcome.arm = static_cast<int>(arm);
    outcome.decision.text = std::move(why);
    return outcome;
  };
  if (options_.arm != ArmPolicy::kAuto)
    return select(options_.arm == ArmPolicy::kFused ? 1 : 0, "as requested");
  if (existing != nullptr)
    return select(ChoiceFor(*existing, phase.name).arm, "as saved");
  if (!outcome.fused_us || !outcome.decomposed_us)
    return select(0, "a cost is unknown");
  return select(*outcome.fused_us < *outcome.decomposed_us ? 1 : 0,
                fmt::format("estimated {:.1f} us fused, {:.1f} us decomposed",
                            *outcome.fused_us, *outcome.decomposed_us));
}

Remark Selector::Consider(std::string label, Site site) {
  const AttentionProblem problem = ProblemOf(site.fused, phases_[0]);
  Remark remark{.node = std::move(label),
                .kind = std::string(Name(problem.kind)),
                .description = problem.ToString()};
  Branch branch{options_.backend, {}};
  bool admitted = false;
  for (const PhaseSizes& phase : phases_) {
    const PhaseOutcome& outcome =
        remark.phases.emplace_back(Decide(site, phase));
    branch.choices.push_back({phase.name, outcome.arm, outcome.kernel});
    admitted = admitted || outcome.decision.admitted();
  }
  const bool as_saved = graph_.body.nodes[site.root].Is<Branch>() &&
                        options_.arm == ArmPolicy::kAuto;
  if (admitted && !as_saved)
    emissions_.push_back({std::move(site), std::move(branch)});
  return remark;
}

Remark Selector::Decline(std::string label, const Decision& miss) const {
  Remark remark{.node = std::move(label)};
  for (const PhaseSizes& phase : phases_)
    remark.phases.push_back({phase.name, miss});
  return remark;
}

}  // namespace graft
