#include "graft/runtime/verify/trials.h"

#include <algorithm>
#include <cmath>

#include "graft/backends/kernel_plan.h"
#include "graft/backends/reference/reference.h"
#include "graft/ir/support/parallel.h"
#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"

namespace graft {
namespace {

using reference::Array;
using reference::Error;

// The model is run again for each group of sites whose operands fill this.
constexpr int64_t kCapturedBytes = int64_t{1} << 30;
// Sites are worked out in fp64 together until they have this many weights.
constexpr int64_t kWeightsAtOnce = int64_t{1} << 27;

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
    arm.passed =
        i == 0 || (report.nan_share < 1 &&
                   (Within(error, excused) ||
                    Within(Worst(graph, outputs[i], original), allowed)));
  }
}

int64_t WeightCount(const SiteProbe& probe) {
  int64_t count = 0;
  for (const Node& node : probe.graph.body.nodes) {
    if (const auto* constant = node.As<Constant>())
      count += constant->value.size();
  }
  return count;
}

absl::Status TryArms(const SiteProbe& probe,
                     const absl::StatusOr<std::vector<Array>>* expected,
                     const ArmOpener& open, SiteReport& report) {
  std::vector<TensorMap> outputs;
  for (ArmReport& arm : std::exchange(report.arms, {})) {
    absl::StatusOr<Session> opened = open(probe, arm.kernel);
    if (IsRefusal(opened.status())) continue;
    GRAFT_ASSIGN_OR_RETURN(Session session, std::move(opened));
    GRAFT_ASSIGN_OR_RETURN(outputs.emplace_back(), session.Run(probe.inputs));
    GRAFT_ASSIGN_OR_RETURN(arm.microseconds, session.TimeLastRun());
    report.arms.push_back(std::move(arm));
  }
  if (expected == nullptr) return absl::OkStatus();
  GRAFT_RETURN_IF_ERROR(expected->status());
  Judge(probe.graph, outputs, **expected, report);
  return absl::OkStatus();
}

absl::Status TryCaptured(std::span<const SiteProbe> probes,
                         std::span<const Trial> trials, Purpose purpose,
                         const ArmOpener& open) {
  const bool checks = purpose == Purpose::kCheck;
  for (size_t first = 0, end = 0; first < probes.size(); first = end) {
    for (int64_t weights = 0; end < probes.size() && weights < kWeightsAtOnce;)
      weights += WeightCount(probes[end++]);
    std::vector<absl::StatusOr<std::vector<Array>>> expected(end - first);
    if (checks) {
      ParallelFor(expected.size(),
                  [&](size_t i) { expected[i] = InFp64(probes[first + i]); });
    }
    for (size_t i = first; i < end; ++i) {
      SiteReport& report = *trials[i].report;
      GRAFT_RETURN_IF_ERROR(
          In("site " + Quote(report.node),
             TryArms(probes[i], checks ? &expected[i - first] : nullptr, open,
                     report)));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status RunTrials(const Graph& graph, std::span<const Trial> trials,
                       const TrialSetting& setting, const ArmOpener& open) {
  while (!trials.empty()) {
    std::vector<SiteProbe> probes;
    for (int64_t bytes = 0;
         probes.size() < trials.size() && bytes < kCapturedBytes;) {
      GRAFT_ASSIGN_OR_RETURN(
          SiteProbe probe,
          CutOut(graph, trials[probes.size()].site,
                 Describe(*setting.device).backend, setting.sizes));
      bytes += probes.emplace_back(std::move(probe)).InputBytes();
    }
    setting.model_ran = false;
    GRAFT_RETURN_IF_ERROR(
        Capture(graph, setting.inputs, setting.device, probes));
    setting.model_ran = true;
    GRAFT_RETURN_IF_ERROR(TryCaptured(probes, trials, setting.purpose, open));
    trials = trials.subspan(probes.size());
  }
  return absl::OkStatus();
}

}  // namespace graft
