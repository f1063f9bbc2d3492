#include "graft/passes/cache_reads.h"

#include <algorithm>

#include "graft/ir/folding_builder.h"
#include "graft/ir/support/status.h"
#include "graft/passes/gate/launches.h"
#include "graft/passes/gate/selection.h"
#include "graft/passes/recognition/key_list.h"
#include "graft/passes/recognition/latent.h"

namespace graft {
namespace {

// Of an arm whose attention takes `admission`.
std::optional<double> CostOfArm(const Region& arm, const PhaseSizes& phase,
                                const Admission& admission) {
  const std::optional<double> rest =
      CostOf(LaunchesOf(arm, phase.typical), admission.device);
  if (!rest || !admission.microseconds) return std::nullopt;
  return *rest + *admission.microseconds;
}

}  // namespace

absl::StatusOr<std::vector<Remark>> ShortenCacheReads(
    Graph& graph, Fusion fusion, const Phase& phase, const DeviceInfo& device,
    const FuseOptions& options) {
  std::vector<Remark> remarks;
  if (!options.fusions.contains(fusion) ||
      std::ranges::none_of(graph.body.nodes, &Node::Is<Attention>))
    return remarks;
  const PhaseSizes sizes(graph, phase);
  const FlashArmCapability capability{options.capability.kernels, {device}};
  const Graph named = WithDistinctNames(graph);
  const std::vector<std::vector<int>> users = FindUsers(named.body);
  std::vector<Emission> emissions;
  for (int id = 0; id < std::ssize(named.body.nodes); ++id) {
    const Node& node = named.body.nodes[id];
    if (!node.Is<Attention>()) continue;
    std::optional<Site> site = fusion == Fusion::kLatent
                                   ? FindLatentSite(named.body, users, id)
                                   : FindKeyListSite(named.body, users, id);
    if (!site) continue;
    const AttentionProblem problem = ProblemOf(site->fused, sizes);
    const Admission admission =
        ChooseKernel(problem, capability, device.backend);
    PhaseOutcome outcome{phase.name, admission.decision, admission.kernel};
    if (outcome.decision.admitted()) {
      outcome.fused_us = CostOfArm(site->fused, sizes, admission);
      outcome.decomposed_us =
          CostOfArm(site->original, sizes,
                    ChooseKernel(ProblemOf(site->original, sizes), capability,
                                 device.backend));
      SelectByCost(options.arm.policy, device, outcome);
      for (Node& inner : site->fused.nodes) {
        if (auto* op = std::get_if<Attention>(&inner.op))
          op->kernel = outcome.kernel;
      }
      emissions.push_back(
          {*std::move(site),
           {device.backend, {{phase.name, outcome.arm, outcome.kernel}}}});
    }
    remarks.push_back(
        {node.name, std::string(Name(fusion)), problem.ToString(), {outcome}});
  }
  if (!emissions.empty()) {
    GRAFT_ASSIGN_OR_RETURN(graph, EmitBranches(named, emissions));
  }
  return remarks;
}

absl::Status TakeChosenArms(Graph& graph, const std::string& phase) {
  if (std::ranges::none_of(graph.body.nodes, &Node::Is<Branch>))
    return absl::OkStatus();
  FoldingBuilder b(graph.symbols);
  GRAFT_ASSIGN_OR_RETURN(
      graph,
      Rewrite(graph, b,
              [&](int, const Node& node) -> std::optional<std::vector<Value>> {
                const auto* branch = node.As<Branch>();
                if (branch == nullptr) return std::nullopt;
                return b.Inline(node.regions[ChoiceFor(*branch, phase).arm],
                                node.operands);
              }));
  return absl::OkStatus();
}

}  // namespace graft
