#include "graft/passes/gate/selection.h"

#include "graft/ir/support/status.h"
#include "graft/passes/gate/launches.h"

namespace graft {
namespace {

// What is missing, and how to supply it.
std::pair<std::string, std::string> WhyCostIsUnknown(
    const PhaseOutcome& outcome, const DeviceInfo& device) {
  if (!device.speed) {
    return {device.ToString() + " has no speed",
            "set DeviceInfo::speed and KernelEnvelope::cost"};
  }
  if (!outcome.decomposed_us)
    return {"no input gives a size of the site", "make it a size of an input"};
  return {outcome.kernel + " has none", "set KernelEnvelope::cost"};
}

AttentionProblem ProblemOfNode(const Region& fused, const Node& node,
                               const PhaseSizes& phase) {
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

}  // namespace

AttentionProblem ProblemOf(const Region& fused, const PhaseSizes& phase) {
  const Node* first = FindAttention(fused);
  AttentionProblem problem = ProblemOfNode(fused, *first, phase);
  for (const Node& node : fused.nodes) {
    if (node.IsAttention() && &node != first)
      problem.others.push_back(ProblemOfNode(fused, node, phase));
  }
  return problem;
}

ArmChoice ChoiceFor(const Branch& branch, const std::string& phase) {
  for (const ArmChoice& choice : branch.choices) {
    if (choice.phase == phase) return choice;
  }
  return branch.choices.empty() ? ArmChoice{} : branch.choices[0];
}

void SelectByCost(ArmPolicy policy, const DeviceInfo& device,
                  PhaseOutcome& outcome) {
  Decision& decision = outcome.decision;
  if (policy == ArmPolicy::kFused || policy == ArmPolicy::kDecomposed) {
    outcome.arm = policy == ArmPolicy::kFused ? 1 : 0;
    decision.text = "as requested";
  } else if (outcome.fused_us && outcome.decomposed_us) {
    outcome.arm = *outcome.fused_us < *outcome.decomposed_us ? 1 : 0;
    decision.text =
        fmt::format("estimated {:.1f} us fused, {:.1f} us decomposed",
                    *outcome.fused_us, *outcome.decomposed_us);
  } else {
    const auto [missing, remedy] = WhyCostIsUnknown(outcome, device);
    decision.text = "a cost is unknown: " + missing;
    decision.remedy = remedy + ", or request the fused arm";
  }
}

Selector::Selector(const Graph& graph, const Region& scope,
                   const FuseOptions& options)
    : scope_(scope), options_(options) {
  for (const Phase& phase :
       options.phases.empty() ? DefaultPhases(graph) : options.phases)
    phases_.emplace_back(graph, phase);
}

Admission Selector::Require(const AttentionProblem& problem,
                            const std::string& kernel) const {
  if (kernel.empty())
    return ChooseKernel(problem, options_.capability, options_.backend);
  FlashArmCapability named = options_.capability;
  std::erase_if(named.kernels, [&](const KernelEnvelope& envelope) {
    return envelope.name != kernel;
  });
  Admission admission = ChooseKernel(problem, named, options_.backend);
  Decision& decision = admission.decision;
  if (decision.reason == Reason::kNoKernel) {
    decision.text = fmt::format("{} does not compute {} attention", kernel,
                                Name(problem.kind));
  }
  if (decision.admitted()) return admission;
  if (const Admission other = Require(problem, ""); other.decision.admitted())
    decision.remedy =
        fmt::format("name {} instead, or no kernel", other.kernel);
  return admission;
}

Admission Selector::Prefer(const AttentionProblem& problem,
                           const std::string& kernel) const {
  Admission admission = Require(problem, kernel);
  return admission.decision.admitted() ? admission : Require(problem, "");
}

void Selector::SelectFastest(const AttentionProblem& problem,
                             const ArmRequest& request,
                             PhaseOutcome& outcome) const {
  std::optional<double> decomposed;
  const Measurement* fused = nullptr;
  for (const Measurement& time : request.measurements) {
    if (time.phase != outcome.phase) continue;
    if (time.kernel.empty()) {
      decomposed = time.microseconds;
    } else if ((request.kernel.empty() || time.kernel == request.kernel) &&
               (fused == nullptr || time.microseconds < fused->microseconds) &&
               Require(problem, time.kernel).decision.admitted()) {
      fused = &time;
    }
  }
  if (!decomposed || fused == nullptr) {
    outcome.decision.text = "a measurement is missing";
    outcome.decision.remedy = "measure arm 0 and a kernel in this phase";
    return;
  }
  outcome.measured = true;
  outcome.kernel = fused->kernel;
  outcome.fused_us = fused->microseconds;
  outcome.decomposed_us = decomposed;
  outcome.arm = fused->microseconds < *decomposed ? 1 : 0;
  outcome.decision.text =
      fmt::format("measured {:.1f} us fused, {:.1f} us decomposed",
                  fused->microseconds, *decomposed);
}

PhaseOutcome Selector::Decide(const Site& site, const PhaseSizes& phase,
                              const ArmRequest& request) const {
  const ArmPolicy policy = request.policy;
  const auto* existing = scope_.nodes[site.position].As<Branch>();
  if (existing != nullptr && existing->backend != options_.backend) {
    return {phase.name,
            {Reason::kNoDevice,
             fmt::format("arm 1 is pinned to {}", Name(existing->backend)),
             "optimise the original model for this target"}};
  }
  if (existing == nullptr && options_.backend == Backend::kCpu &&
      !options_.offer_cpu_arm && policy != ArmPolicy::kFused &&
      policy != ArmPolicy::kMeasured) {
    return {phase.name,
            {Reason::kNotRequested, "the CPU gets a fused arm only on request",
             "request the fused arm"}};
  }
  const AttentionProblem problem = ProblemOf(site.fused, phase);
  const bool as_saved = existing != nullptr && policy == ArmPolicy::kAuto;
  const ArmChoice saved =
      as_saved ? ChoiceFor(*existing, phase.name) : ArmChoice{};
  const Admission admission = saved.phase == phase.name
                                  ? Prefer(problem, saved.kernel)
                                  : Require(problem, request.kernel);
  PhaseOutcome outcome{phase.name, admission.decision, admission.kernel};
  if (!admission.decision.admitted()) return outcome;
  outcome.fused_us = admission.microseconds;
  const Region& spared = site.overlap ? site.overlap->rest : site.original;
  outcome.decomposed_us = CostOf(
      LaunchesOf(spared, phase.typical, options_.fusions), admission.device);
  // A measurement is of all of arm 0.
  if (policy == ArmPolicy::kMeasured && !site.overlap) {
    SelectFastest(problem, request, outcome);
  } else if (as_saved) {
    outcome.arm = static_cast<int>(saved.arm);
    outcome.decision.text = "as saved";
  } else {
    SelectByCost(policy, admission.device, outcome);
  }
  return outcome;
}

Remark Selector::Consider(std::string label, Site site,
                          const ArmRequest& request) {
  const AttentionProblem problem = ProblemOf(site.fused, phases_[0]);
  Remark remark{.node = std::move(label),
                .kind = std::string(Name(problem.kind)),
                .description = problem.ToString()};
  if (site.overlap) remark.description += "; " + site.overlap->text;
  Branch branch{options_.backend, {}, site.names};
  bool admitted = false;
  for (const PhaseSizes& phase : phases_) {
    const PhaseOutcome& outcome =
        remark.phases.emplace_back(Decide(site, phase, request));
    branch.choices.push_back({phase.name, outcome.arm, outcome.kernel});
    admitted = admitted || outcome.decision.admitted();
  }
  // A saved choice must not outlive a request that its site declines.
  const auto* existing = scope_.nodes[site.position].As<Branch>();
  if (existing == nullptr ? admitted
                          : existing->backend == options_.backend &&
                                request.policy != ArmPolicy::kAuto &&
                                (admitted || !request.kernel.empty()))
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
