#include "graft/runtime/verify.h"

#include <algorithm>
#include <cmath>

#include "graft/backends/catalog.h"
#include "graft/backends/reference/reference.h"
#include "graft/ir/support/parallel.h"
#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"
#include "graft/passes/gate/selection.h"
#include "graft/passes/recognition/recognise.h"
#include "graft/runtime/plan.h"
#include "graft/runtime/session.h"
#include "graft/runtime/verify/sample_inputs.h"
#include "graft/runtime/verify/site_probe.h"

namespace graft {
namespace {

using reference::Array;
using reference::Error;

// Several tiles with ragged ends, yet quick in fp64.
constexpr SampleShape kShapeToCheck = {.batch = 2, .tokens = 37, .length = 150};
constexpr SampleShape kShapeToTime = {.batch = 1, .tokens = 512, .length = 512};
// The model is run again for each group of sites whose operands fill this.
constexpr int64_t kCapturedBytes = int64_t{1} << 30;

enum class Purpose : uint8_t { kCheck, kTime };

Error Worst(const Graph& graph, const TensorMap& outputs,
            const std::vector<Array>& expected) {
  Error worst;
  for (size_t i = 0; i < expected.size(); ++i) {
    const Error error =
        reference::Compare(outputs.at(graph.result_names[i]), expected[i]);
    worst = {std::max(worst.max, error.max),
             std::max(worst.relative, error.relative)};
  }
  return worst;
}

bool Within(const Error& error, const Error& bound) {
  return std::isfinite(error.max) && error.max <= bound.max &&
         error.relative <= bound.relative;
}

std::vector<Array> ToArrays(const TensorMap& tensors,
                            const std::vector<std::string>& names) {
  std::vector<Array> arrays;
  arrays.reserve(names.size());
  for (const std::string& name : names)
    arrays.push_back(Array::From(tensors.at(name)));
  return arrays;
}

absl::StatusOr<std::vector<Array>> InFp64(const SiteProbe& probe) {
  std::vector<std::string> names;
  for (const Value input : probe.graph.body.parameters())
    names.push_back(probe.graph.body.node(input).name);
  return reference::Evaluate(probe.graph.body, ToArrays(probe.inputs, names),
                             {});
}

double NanShare(const std::vector<Array>& arrays) {
  double nans = 0;
  double all = 0;
  for (const Array& array : arrays) {
    nans += static_cast<double>(std::ranges::count_if(
        array.values, [](double x) { return std::isnan(x); }));
    all += static_cast<double>(array.values.size());
  }
  return nans / std::max(all, 1.0);
}

// `outputs` has those of each arm.
void Judge(const Graph& graph, const std::vector<TensorMap>& outputs,
           const std::vector<Array>& expected, SiteReport& report) {
  const std::vector<Array> original = ToArrays(outputs[0], graph.result_names);
  const Error allowed = {report.tolerance, report.tolerance};
  // Large scores cost either arm digits, and a bound of infinity is none.
  Error excused = Worst(graph, outputs[0], expected);
  excused = std::isfinite(excused.max) ? excused : Error{};
  excused = {std::max(2 * excused.max, allowed.max),
             std::max(2 * excused.relative, allowed.relative)};
  report.nan_share = NanShare(expected);
  for (size_t i = 0; i < outputs.size(); ++i) {
    const Error error = Worst(graph, outputs[i], expected);
    ArmReport& arm = report.arms[i];
    arm.max_error = error.max;
    arm.relative_error = error.relative;
    arm.passed = Within(error, excused) ||
                 Within(Worst(graph, outputs[i], original), allowed);
  }
}

bool Fits(const SymbolValues& sizes, const SymbolRanges& ranges) {
  return std::ranges::all_of(sizes, [&](const auto& size) {
    return Dim::Symbol(size.first).Bounds(ranges).Contains(size.second);
  });
}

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
    GRAFT_RETURN_IF_ERROR(CheckSizes());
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
  absl::Status CheckSizes() const {
    const SymbolValues known = SampleSizes(model_, {}, {});
    for (const auto& [name, value] : options_.sizes) {
      if (!known.contains(name)) {
        return InvalidArgument(
            "the model has no size {}; it has: {}", Quote(name),
            known.empty() ? "none" : Join(known, ", ", [](const auto& size) {
              return QuoteIfNeeded(size.first);
            }));
      }
      const SymbolValues size = {{name, value}};
      if (std::ranges::none_of(phases_, [&](const Phase& phase) {
            return Fits(size, RangesIn(model_, phase));
          })) {
        return OutOfRange(
            "the size {} must be in {}, not {}", QuoteIfNeeded(name),
            Dim::Symbol(name).Bounds(RangesIn(model_, phases_[0])).ToString(),
            value);
      }
    }
    return absl::OkStatus();
  }

  absl::Status FindSites() {
    ArmRequest fused = options_.arm;
    fused.policy = ArmPolicy::kFused;
    for (SitePin& pin : fused.pins) pin.policy.reset();
    Graph copy = model_;
    GRAFT_ASSIGN_OR_RETURN(remarks_, FuseFor(copy, *device_, fused, phases_));
    candidates_ = FindCandidates(model_);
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

  // With the arms to try, but nothing known of them.
  SiteReport Outline(int site, size_t phase, const PhaseSizes& sizes) const {
    const Remark& remark = remarks_[site];
    SiteReport report{site, remark.node, remark.description,
                      remark.phases[phase].decision};
    if (!report.decision.admitted()) return report;
    const Site& arms = *candidates_[site].site;
    const AttentionProblem problem = ProblemOf(arms.fused, sizes);
    report.tolerance = reference::Tolerance(problem.dtype);
    for (const Node& node : arms.fused.nodes) {
      if (node.Is<Cast>() && IsHalf(node.types[0].dtype))
        report.tolerance = std::max(report.tolerance,
                                    reference::Tolerance(node.types[0].dtype));
    }
    report.arms.emplace_back();
    const std::string& named = requests_[site].kernel;
    for (const KernelEnvelope& kernel : BuiltinKernels()) {
      if ((named.empty() || named == kernel.name) &&
          Admit(problem, kernel, Describe(*device_)).admitted())
        report.arms.push_back({kernel.name});
    }
    return report;
  }

  absl::StatusOr<PhaseReport> Examine(size_t phase, const TensorMap& inputs) {
    model_ran_ = false;
    PhaseReport report{phases_[phase].name};
    GRAFT_ASSIGN_OR_RETURN(report.sizes, BindSizes(model_, inputs));
    const PhaseSizes sizes(model_, phases_[phase]);
    for (int site = 0; site < std::ssize(remarks_); ++site) {
      const ArmPolicy policy = requests_[site].policy;
      if (purpose_ == Purpose::kCheck ? policy != ArmPolicy::kDecomposed
                                      : policy == ArmPolicy::kMeasured)
        report.sites.push_back(Outline(site, phase, sizes));
    }
    for (auto next = report.sites.begin(); next != report.sites.end();) {
      std::vector<SiteReport*> group;
      std::vector<SiteProbe> probes;
      for (int64_t bytes = 0;
           next != report.sites.end() && bytes < kCapturedBytes; ++next) {
        if (next->arms.empty()) continue;
        group.push_back(&*next);
        GRAFT_ASSIGN_OR_RETURN(
            probes.emplace_back(),
            CutOut(model_, *candidates_[next->site].site,
                   Describe(*device_).backend, report.sizes));
        bytes += probes.back().InputBytes();
      }
      model_ran_ = false;
      GRAFT_RETURN_IF_ERROR(Capture(model_, inputs, device_, probes));
      model_ran_ = true;
      GRAFT_RETURN_IF_ERROR(TryAll(probes, group));
    }
    return report;
  }

  absl::Status TryAll(const std::vector<SiteProbe>& probes,
                      const std::vector<SiteReport*>& reports) const {
    std::vector<absl::StatusOr<std::vector<Array>>> expected(probes.size());
    if (purpose_ == Purpose::kCheck)
      ParallelFor(probes.size(),
                  [&](size_t i) { expected[i] = InFp64(probes[i]); });
    for (size_t i = 0; i < probes.size(); ++i) {
      const std::string where = "site " + Quote(reports[i]->node);
      GRAFT_ASSIGN_OR_RETURN(const std::vector<TensorMap> outputs,
                             In(where, RunArms(probes[i], reports[i]->arms)));
      if (purpose_ != Purpose::kCheck) continue;
      GRAFT_RETURN_IF_ERROR(In(where, expected[i].status()));
      Judge(probes[i].graph, outputs, *expected[i], *reports[i]);
    }
    return absl::OkStatus();
  }

  absl::StatusOr<std::vector<TensorMap>> RunArms(
      const SiteProbe& probe, std::vector<ArmReport>& arms) const {
    std::vector<TensorMap> outputs;
    for (ArmReport& arm : arms) {
      const bool fused = !arm.kernel.empty();
      GRAFT_ASSIGN_OR_RETURN(
          Session session,
          Session::CreateFor(
              probe.graph, probe.inputs, device_,
              {fused ? ArmPolicy::kFused : ArmPolicy::kDecomposed,
               arm.kernel}));
      if (fused && session.fused_sites() == 0)
        return Internal("{} admits the site, but did not run", arm.kernel);
      GRAFT_ASSIGN_OR_RETURN(outputs.emplace_back(), session.Run(probe.inputs));
      GRAFT_ASSIGN_OR_RETURN(arm.microseconds, session.TimeLastRun());
    }
    return outputs;
  }

  const Graph& model_;
  const std::shared_ptr<Device>& device_;
  const VerifyOptions& options_;
  Purpose purpose_;
  std::vector<Phase> phases_;
  // By site.
  std::vector<Candidate> candidates_;
  std::vector<Remark> remarks_;
  std::vector<ArmRequest> requests_;
  bool model_ran_ = false;  // If so, an error is not the inputs' fault.
};

}  // namespace

absl::StatusOr<std::vector<PhaseReport>> VerifySites(
    const Graph& model, const std::shared_ptr<Device>& device,
    const VerifyOptions& options) {
  return Examiner(model, device, options, Purpose::kCheck).Run();
}

absl::StatusOr<std::vector<Measurement>> MeasureSites(
    const Graph& model, const std::shared_ptr<Device>& device,
    const VerifyOptions& options) {
  GRAFT_ASSIGN_OR_RETURN(
      const std::vector<PhaseReport> phases,
      Examiner(model, device, options, Purpose::kTime).Run());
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
