#include "graft/runtime/verify.h"

#include <algorithm>

#include "graft/backends/catalog.h"
#include "graft/backends/kernel_plan.h"
#include "graft/backends/reference/reference.h"
#include "graft/ir/opaque_ops.h"
#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"
#include "graft/passes/fuse_kernels.h"
#include "graft/passes/gate/selection.h"
#include "graft/passes/recognition/named_sites.h"
#include "graft/runtime/plan.h"
#include "graft/runtime/session.h"
#include "graft/runtime/stretch.h"
#include "graft/runtime/verify/fusions.h"
#include "graft/runtime/verify/sample_inputs.h"
#include "graft/runtime/verify/trace.h"
#include "graft/runtime/verify/trials.h"

namespace graft {
namespace {

// Several tiles with ragged ends, yet quick in fp64.
constexpr SampleShape kShapeToCheck = {.batch = 2, .tokens = 37, .length = 150};
constexpr SampleShape kShapeToTime = {.batch = 1, .tokens = 512, .length = 512};

class Examiner {
 public:
  Examiner(const Graph& model, const std::shared_ptr<Device>& device,
           const VerifyOptions& options, Purpose purpose)
      : model_(model),
        device_(device),
        options_(options),
        purpose_(purpose),
        phases_(options.phases.empty() ? DefaultPhases(model)
                                       : options.phases) {}

  absl::StatusOr<std::vector<PhaseReport>> Run() {
    GRAFT_RETURN_IF_ERROR(CheckSizes(model_, phases_, options_.sizes));
    GRAFT_RETURN_IF_ERROR(FindSites());
    GRAFT_ASSIGN_OR_RETURN(const std::optional<size_t> served, ServedPhase());
    std::vector<PhaseReport> reports;
    for (size_t i = 0; i < phases_.size(); ++i) {
      if (served && i != served && purpose_ == Purpose::kCheck) continue;
      GRAFT_ASSIGN_OR_RETURN(
          reports.emplace_back(),
          i == served ? Examine(i, *options_.inputs) : ExamineOnSamples(i));
    }
    return reports;
  }

 private:
  absl::Status FindSites() {
    ArmRequest request = options_.arm;
    request.policy = ArmPolicy::kFused;
    for (SitePin& pin : request.pins) pin.policy.reset();
    fused_ = model_;
    GRAFT_ASSIGN_OR_RETURN(
        remarks_,
        PipelineFor(device_->info(), {.arm = request, .phases = phases_})
            .Optimise(fused_));
    std::vector<std::string> names;
    names.reserve(remarks_.size());
    for (const Remark& remark : remarks_) names.push_back(remark.node);
    GRAFT_ASSIGN_OR_RETURN(requests_, RequestsBySite(options_.arm, names));
    return absl::OkStatus();
  }

  absl::StatusOr<std::optional<size_t>> ServedPhase() const {
    if (!options_.inputs) return std::nullopt;
    GRAFT_ASSIGN_OR_RETURN(const SymbolValues sizes,
                           BindSizes(model_, *options_.inputs));
    for (size_t i = phases_.size(); i-- > 0;) {
      if (Fits(sizes, RangesIn(model_, phases_[i]))) return i;
    }
    return OutOfRange("the inputs are too large for the {} phase",
                      phases_[0].name);
  }

  // A model's tables bound its lengths and indices in ways that its types need
  // not tell, so these shrink until it runs.
  absl::StatusOr<PhaseReport> ExamineOnSamples(size_t phase) {
    const SymbolRanges ranges = RangesIn(model_, phases_[phase]);
    SampleShape shape =
        purpose_ == Purpose::kCheck ? kShapeToCheck : kShapeToTime;
    for (int64_t limit = shape.length;; limit /= 2) {
      shape.length = std::max<int64_t>(limit, 1);
      shape.tokens = std::min(shape.tokens, shape.length);
      SymbolValues sizes = SampleSizes(model_, phases_[phase], shape);
      for (const auto& [name, value] : options_.sizes) {
        if (Fits({{name, value}}, ranges)) sizes[name] = value;
      }
      GRAFT_ASSIGN_OR_RETURN(const TensorMap inputs,
                             SampleInputs(model_, sizes, limit));
      absl::StatusOr<PhaseReport> report = Examine(phase, inputs);
      if (report.ok()) report->made_up = true;
      if (report.ok() || model_ran_) return report;
      if (limit == 0) {
        return In(options_.sizes.empty()
                      ? "the model refuses made-up inputs, so give it real ones"
                      : "the model refuses made-up inputs of these sizes",
                  report.status());
      }
    }
  }

  // Lists the arms to try.
  void Outline(const Site& arms, const PhaseSizes& sizes,
               SiteReport& report) const {
    const AttentionProblem problem = ProblemOf(arms.fused, sizes);
    report.tolerance = reference::Tolerance(problem.dtype);
    for (const Node& node : arms.fused.nodes) {
      if (node.Is<Cast>() && IsHalf(node.types[0].dtype))
        report.tolerance = std::max(report.tolerance,
                                    reference::Tolerance(node.types[0].dtype));
    }
    report.arms.emplace_back();
    const std::string& named = requests_[report.site].kernel;
    for (const Admission& each :
         RankKernels(problem, BuiltinKernels(), Describe(*device_))) {
      if (named.empty() || named == each.kernel)
        report.arms.push_back({each.kernel});
    }
  }

  // Tries the report's sites that are in a straight graph.
  absl::Status TrySites(const Graph& part, const Phase& phase,
                        const TrialSetting& setting,
                        PhaseReport& report) const {
    const std::vector<Candidate> candidates =
        FindNamedCandidates(WithDistinctNames(part));
    const PhaseSizes sizes(part, phase);
    std::vector<Trial> trials;
    for (SiteReport& site : report.sites) {
      const auto found =
          std::ranges::find(candidates, site.node, &Candidate::node);
      if (found == candidates.end() || !site.decision.admitted()) continue;
      const std::optional<Site>& arms = found->site;
      if (!arms) continue;
      Outline(*arms, sizes, site);
      trials.push_back({*arms, &site});
    }
    return RunTrials(part, trials, setting,
                     [&](const SiteProbe& probe, const std::string& kernel) {
                       return SessionOfArm(probe, kernel);
                     });
  }

  absl::Status ExaminePart(const Graph& part, const TensorMap& inputs,
                           const SymbolValues& sizes, const Phase& phase,
                           PhaseReport& report) {
    const TrialSetting setting{inputs, sizes, device_, purpose_, model_ran_};
    GRAFT_RETURN_IF_ERROR(TrySites(part, phase, setting, report));
    if (purpose_ != Purpose::kCheck) return absl::OkStatus();
    VerifyOptions options = options_;
    // Those of other parts would be errors.
    if (&part != &model_) {
      std::erase_if(options.arm.pins, [&](const SitePin& pin) {
        ArmRequest alone;
        alone.pins = {pin};
        return !pin.FusedKind() || !CheckFusionPins(part, alone).ok();
      });
    }
    GRAFT_ASSIGN_OR_RETURN(std::vector<SiteReport> fusions,
                           CheckFusions(part, phase, options, setting));
    const int first =
        report.fusions.empty() ? 0 : report.fusions.back().site + 1;
    for (SiteReport& fusion : fusions)
      report.fusions.emplace_back(std::move(fusion)).site += first;
    return absl::OkStatus();
  }

  absl::StatusOr<PhaseReport> Examine(size_t phase, const TensorMap& inputs) {
    model_ran_ = false;
    PhaseReport report{phases_[phase].name};
    GRAFT_ASSIGN_OR_RETURN(report.sizes, BindSizes(model_, inputs));
    for (int site = 0; site < std::ssize(remarks_); ++site) {
      const ArmPolicy policy = requests_[site].policy;
      if (purpose_ == Purpose::kCheck ? policy == ArmPolicy::kDecomposed
                                      : policy != ArmPolicy::kMeasured)
        continue;
      const Remark& remark = remarks_[site];
      report.sites.push_back({.site = site,
                              .node = remark.node,
                              .description = remark.description,
                              .decision = remark.phases[phase].decision,
                              .kind = remark.kind});
    }
    if (IsStraight(model_.body)) {
      GRAFT_RETURN_IF_ERROR(
          ExaminePart(model_, inputs, report.sizes, phases_[phase], report));
      return report;
    }
    GRAFT_ASSIGN_OR_RETURN(const std::vector<TracedStage> stages,
                           TraceStages(fused_, inputs, device_));
    for (const TracedStage& stage : stages) {
      GRAFT_RETURN_IF_ERROR(ExaminePart(stage.graph, stage.inputs, {},
                                        {phases_[phase].name}, report));
    }
    for (SiteReport& site : report.sites) {
      if (!site.decision.admitted() || !site.arms.empty()) continue;
      site.decision = {Reason::kNotRequested, "these inputs do not reach it",
                       "give inputs that take its branch or enter its loop"};
    }
    return report;
  }

  absl::StatusOr<Session> SessionOfArm(const SiteProbe& probe,
                                       const std::string& kernel) const {
    const bool fused = !kernel.empty();
    GRAFT_ASSIGN_OR_RETURN(
        Session session,
        Session::CreateFor(
            probe.graph, probe.inputs, device_,
            {fused ? ArmPolicy::kFused : ArmPolicy::kDecomposed, kernel}));
    if (fused && session.fused_sites() == 0)
      return Internal("{} admits the site, but did not run", kernel);
    for (const Remark& remark : session.remarks()) {
      const PhaseOutcome& outcome = remark.phases[0];
      if (fused && outcome.arm == 1 && outcome.kernel != kernel)
        return Refusal(outcome.decision.text);
    }
    return session;
  }

  const Graph& model_;
  const std::shared_ptr<Device>& device_;
  const VerifyOptions& options_;
  Purpose purpose_;
  std::vector<Phase> phases_;
  Graph fused_;  // With arm 1 at every site that a kernel admits.
  // By site.
  std::vector<Remark> remarks_;
  std::vector<ArmRequest> requests_;
  bool model_ran_ = false;  // If so, an error is not the inputs' fault.
};

absl::StatusOr<std::vector<PhaseReport>> ExamineModel(
    Graph model, const std::shared_ptr<Device>& device,
    const VerifyOptions& options, Purpose purpose) {
  GRAFT_RETURN_IF_ERROR(CheckSupported({&model}));
  if (options.inputs) {
    GRAFT_ASSIGN_OR_RETURN(model, Stretched(std::move(model), *options.inputs));
  }
  return Examiner(model, device, options, purpose).Run();
}

}  // namespace

absl::StatusOr<std::vector<PhaseReport>> VerifySites(
    const Graph& model, const std::shared_ptr<Device>& device,
    const VerifyOptions& options) {
  return ExamineModel(model, device, options, Purpose::kCheck);
}

absl::StatusOr<std::vector<Measurement>> MeasureSites(
    const Graph& model, const std::shared_ptr<Device>& device,
    const VerifyOptions& options) {
  GRAFT_ASSIGN_OR_RETURN(const std::vector<PhaseReport> phases,
                         ExamineModel(model, device, options, Purpose::kTime));
  std::vector<Measurement> measurements;
  for (const PhaseReport& phase : phases) {
    for (const SiteReport& site : phase.sites) {
      for (const ArmReport& arm : site.arms)
        measurements.push_back(
            {site.site, phase.phase, arm.kernel, arm.microseconds});
    }
  }
  return measurements;
}

}  // namespace graft
