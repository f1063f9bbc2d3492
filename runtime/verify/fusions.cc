#include "graft/runtime/verify/fusions.h"

#include <map>

#include "graft/backends/reference/reference.h"
#include "graft/ir/support/status.h"
#include "graft/passes/fuse_kernels.h"
#include "graft/runtime/plan.h"

namespace graft {
namespace {

// Arm 1 wherever `request` does not ask for arm 0.
ArmRequest Eager(ArmRequest request) {
  const auto raise = [](ArmPolicy& policy) {
    if (policy != ArmPolicy::kDecomposed) policy = ArmPolicy::kFused;
  };
  raise(request.policy);
  for (SitePin& pin : request.pins) {
    if (pin.policy) raise(*pin.policy);
  }
  return request;
}

// That of the narrowest type that the region rounds to.
double ToleranceOf(const Region& region) {
  double tolerance = 0;
  for (const Node& node : region.nodes) {
    // A group's largest element keeps 8 bits, as one of bf16 does.
    if (const auto* op = node.As<Dequantize>(); op != nullptr && op->narrows)
      tolerance = std::max(tolerance, reference::Tolerance(DType::kBF16));
    if (!node.operands.empty())
      tolerance =
          std::max(tolerance, reference::Tolerance(node.types[0].dtype));
  }
  return tolerance;
}

absl::StatusOr<Session> SessionOfFusion(const SiteProbe& probe, int arm,
                                        bool weights_by_column,
                                        const std::shared_ptr<Device>& device) {
  Graph graph = probe.graph;
  for (Node& node : graph.body.nodes) {
    if (auto* branch = std::get_if<Branch>(&node.op))
      branch->choices = {{.arm = arm}};
  }
  GRAFT_ASSIGN_OR_RETURN(graph, InlineArms(graph, ""));
  return Session::CreateAsIs(
      {.graph = std::move(graph), .weights_by_column = weights_by_column},
      device);
}

// Those of the fusions from number `first` on.
absl::StatusOr<std::vector<SiteReport>> CheckBranches(
    const Specialised& staged, int first, const TrialSetting& setting) {
  const Region& body = staged.graph.body;
  std::map<std::string_view, int> branches;
  for (int id = 0; id < std::ssize(body.nodes); ++id) {
    if (body.nodes[id].Is<Branch>()) branches[body.nodes[id].name] = id;
  }
  std::vector<SiteReport> reports;
  reports.reserve(staged.fusions.size());  // The trials point into it.
  std::vector<Trial> trials;
  for (int i = first; i < std::ssize(staged.fusions); ++i) {
    const Remark& remark = staged.fusions[i];
    const PhaseOutcome& outcome = remark.phases[0];
    if (outcome.arm == 0) continue;
    const Site site = SiteOfBranch(body, branches.at(remark.node));
    reports.push_back({.site = i,
                       .node = remark.node,
                       .description = remark.description,
                       .decision = outcome.decision,
                       .arms = {{}, {outcome.kernel}},
                       .tolerance = ToleranceOf(site.original),
                       .kind = remark.kind});
    trials.push_back({site, &reports.back()});
  }
  GRAFT_RETURN_IF_ERROR(RunTrials(
      staged.graph, trials, setting,
      [&](const SiteProbe& probe, const std::string& kernel) {
        return SessionOfFusion(probe, kernel.empty() ? 0 : 1,
                               staged.weights_by_column, setting.device);
      }));
  return reports;
}

}  // namespace

absl::StatusOr<std::vector<SiteReport>> CheckFusions(
    const Graph& model, const Phase& phase, const VerifyOptions& options,
    const TrialSetting& setting) {
  const Phase planned = AsPlanned(model, phase, setting.sizes);
  const Pipeline pipeline =
      PipelineFor(setting.device->info(), {.arm = Eager(options.arm),
                                           .phases = {planned},
                                           .fusions = options.fusions});
  Graph optimised = model;
  GRAFT_RETURN_IF_ERROR(pipeline.Optimise(optimised).status());
  std::vector<SiteReport> reports;
  int first = 0;
  for (const std::string_view pass : kBranchingPasses) {
    GRAFT_ASSIGN_OR_RETURN(const Specialised staged,
                           pipeline.Specialise(optimised, planned, pass));
    if (first == std::ssize(staged.fusions)) continue;
    GRAFT_ASSIGN_OR_RETURN(const std::vector<SiteReport> own,
                           CheckBranches(staged, first, setting));
    reports.insert(reports.end(), own.begin(), own.end());
    first = static_cast<int>(staged.fusions.size());
  }
  return reports;
}

}  // namespace graft
