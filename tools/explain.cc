// `graft explain` and `graft opt`.
#include <absl/strings/match.h>
#include <absl/strings/numbers.h>

#include <algorithm>

#include "graft/backends/catalog.h"
#include "graft/frontends/model_file.h"
#include "graft/ir/support/file.h"
#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"
#include "graft/runtime/devices.h"
#include "graft/tools/commands.h"
#include "graft/tools/drawing.h"
#include "graft/tools/output.h"
#include "graft/tools/site_list.h"

namespace graft::tools {
namespace {

constexpr std::string_view kAssumedGpu = "cuda:sm_";

struct Optimised {
  Graph graph;
  std::string target;
  std::vector<Remark> remarks;

  int64_t fused() const {
    return std::count_if(remarks.begin(), remarks.end(),
                         [](const Remark& remark) { return remark.fused(); });
  }
};

absl::StatusOr<FuseOptions> OptionsFor(const std::string& target) {
  if (target == "cpu")
    return FuseOptions{Backend::kCpu, {BuiltinKernels(), {CpuInfo()}}};
  if (target == "auto" || target == "cuda") {
    FuseOptions options{.capability = ProductionCapability()};
    if (target == "auto")
      options.backend = options.capability.topology[0].backend;
    return options;
  }
  int sm = 0;
  if (!target.starts_with(kAssumedGpu) ||
      !absl::SimpleAtoi(target.substr(kAssumedGpu.size()), &sm) || sm < 10) {
    return InvalidArgument(
        "target {} is not auto, cpu, cuda or of the form cuda:sm_90",
        Quote(target));
  }
  return FuseOptions{Backend::kCuda, {BuiltinKernels(), {TypicalGpu(sm)}}};
}

// Adds the times that the request needs, from the target's device.
absl::Status Measure(const Arguments& arguments, const Graph& model,
                     const Graph& graph, VerifyOptions& request) {
  if (!AsksToMeasure(request.arm)) {
    return arguments.inputs || !arguments.sizes.empty()
               ? InvalidArgument("--inputs and --size need --arm measured")
               : absl::OkStatus();
  }
  if (arguments.target.starts_with(kAssumedGpu)) {
    return InvalidArgument(
        "--arm measured needs a real device, but {} is assumed; use --target "
        "cuda",
        arguments.target);
  }
  GRAFT_ASSIGN_OR_RETURN(const std::shared_ptr<Device> device,
                         OpenDevice(arguments.target));
  GRAFT_ASSIGN_OR_RETURN(request.inputs, ReadInputs(arguments, model, graph));
  GRAFT_ASSIGN_OR_RETURN(request.arm.measurements,
                         MeasureSites(graph, device, request));
  return absl::OkStatus();
}

absl::StatusOr<Optimised> LoadAndOptimise(const Arguments& arguments) {
  GRAFT_ASSIGN_OR_RETURN(VerifyOptions request, ParseRequest(arguments));
  GRAFT_ASSIGN_OR_RETURN(FuseOptions options, OptionsFor(arguments.target));
  Optimised result{.target = arguments.target == "auto"
                                 ? std::string(Name(options.backend))
                                 : arguments.target};
  GRAFT_ASSIGN_OR_RETURN(const Graph model, LoadModel(arguments.model));
  GRAFT_ASSIGN_OR_RETURN(result.graph, WithPrecision(model, arguments));
  options.phases = request.phases =
      DefaultPhases(result.graph, arguments.capacity.value_or(kMaxSymbolValue));
  GRAFT_RETURN_IF_ERROR(Measure(arguments, model, result.graph, request));
  options.arm = request.arm;
  GRAFT_ASSIGN_OR_RETURN(result.remarks, FuseAttention(result.graph, options));
  return result;
}

// The phase that speaks for a site: one that declined it, else the last.
const PhaseOutcome& Verdict(const Remark& remark) {
  return *std::find_if(
      remark.phases.begin(), remark.phases.end() - 1,
      [](const PhaseOutcome& outcome) { return !outcome.decision.admitted(); });
}

Json ToJson(const PhaseOutcome& outcome) {
  const Decision& decision = outcome.decision;
  return {{"kernel", OrNull(outcome.kernel)},
          {"reason", decision.text},
          {"code", Name(decision.reason)},
          {"stopped_at", OrNull(decision.node)},
          {"remedy", OrNull(decision.remedy)}};
}

Json ToJson(const Optimised& result) {
  Json sites = Json::array();
  for (const Remark& remark : result.remarks) {
    Json site = {{"site", sites.size()},
                 {"node", remark.node},
                 {"kind", remark.kind},
                 {"fused", remark.fused()}};
    site.update(ToJson(Verdict(remark)));
    site["description"] = OrNull(remark.description);
    for (const PhaseOutcome& outcome : remark.phases) {
      Json& phase = site["phases"][outcome.phase] = {
          {"arm", outcome.arm},
          {"measured", outcome.measured},
          {"fused_us", OrNull(outcome.fused_us)},
          {"decomposed_us", OrNull(outcome.decomposed_us)}};
      phase.update(ToJson(outcome));
    }
    sites.push_back(std::move(site));
  }
  return {{"target", result.target}, {"sites", sites}};
}

std::string Choice(const PhaseOutcome& outcome) {
  if (!outcome.decision.admitted()) return "no arm 1";
  return outcome.arm == 1 ? outcome.kernel : "arm 0";
}

// For sites that made the same choice in this phase.
std::string Cell(const std::vector<Remark>& remarks, const Group& sites,
                 size_t phase) {
  std::vector<double> fused;
  std::vector<double> decomposed;
  for (const int site : sites) {
    const PhaseOutcome& outcome = remarks[site].phases[phase];
    if (!outcome.fused_us || !outcome.decomposed_us) continue;
    fused.push_back(*outcome.fused_us);
    decomposed.push_back(*outcome.decomposed_us);
  }
  const PhaseOutcome& first = remarks[sites[0]].phases[phase];
  if (fused.empty()) return Choice(first);
  return fmt::format("{} ({}{:.0f} vs {:.0f} us)", Choice(first),
                     first.measured ? "" : "~", Median(fused),
                     Median(decomposed));
}

std::vector<Group> LikeSites(const std::vector<Remark>& remarks, bool all) {
  std::vector<std::string> keys;
  keys.reserve(remarks.size());
  for (const Remark& remark : remarks) {
    keys.push_back(
        all || remarks.size() <= kMostSingleRows
            ? std::to_string(keys.size())
            : remark.description +
                  Join(remark.phases, "", [](const PhaseOutcome& outcome) {
                    return fmt::format(" {} {} {}", Choice(outcome),
                                       Name(outcome.decision.reason),
                                       outcome.measured);
                  }));
  }
  return GroupByKey(keys);
}

void PrintSites(const Optimised& result, bool all) {
  const std::vector<Remark>& remarks = result.remarks;
  if (remarks.empty()) return fmt::print("No attention found.\n");
  std::vector<Row> rows = {{"#", "site"}};
  for (const PhaseOutcome& outcome : remarks[0].phases)
    rows[0].push_back(outcome.phase);
  rows[0].emplace_back("attention");
  const std::vector<Group> groups = LikeSites(remarks, all);
  bool timed = false;
  for (const Group& sites : groups) {
    const Remark& first = remarks[sites[0]];
    Row& row = rows.emplace_back(
        Row{ListNumbers(sites), NameFirst(first.node, sites.size())});
    for (size_t phase = 0; phase < first.phases.size(); ++phase) {
      row.push_back(Cell(remarks, sites, phase));
      timed = timed || row.back() != Choice(first.phases[phase]);
    }
    row.push_back(first.description.empty() ? "near miss"
                                            : Printable(first.description));
  }
  PrintTable(rows);
  fmt::print("\n{} of {} {} a fused arm for {}{}.\n", result.fused(),
             Counted(remarks.size(), "site"),
             remarks.size() == 1 ? "has" : "have", result.target,
             remarks[0].phases.size() > 1 ? " in every phase" : "");
  if (timed) fmt::print("Times are fused vs decomposed; ~ marks estimates.\n");
  if (groups.size() < remarks.size())
    fmt::print("Like sites share a row; --all lists each.\n");
  fmt::print("{}", ListRefusals(RefusalsIn(remarks), all));
}

absl::Status Report(const Optimised& result, const Arguments& arguments) {
  arguments.json ? PrintJson(ToJson(result))
                 : PrintSites(result, arguments.all);
  if (!arguments.require_fused ||
      (result.fused() > 0 && result.fused() == std::ssize(result.remarks)))
    return absl::OkStatus();
  if (result.remarks.empty())
    return absl::DataLossError("--require-fused: there is no site");
  return absl::DataLossError(
      fmt::format("--require-fused: {} of {} sites have a fused arm",
                  result.fused(), result.remarks.size()));
}

}  // namespace

absl::Status Explain(const Arguments& arguments) {
  GRAFT_ASSIGN_OR_RETURN(const Optimised result, LoadAndOptimise(arguments));
  return Report(result, arguments);
}

absl::Status Optimise(const Arguments& arguments) {
  const bool draws = absl::EndsWithIgnoreCase(arguments.output, ".dot");
  if (!draws && !absl::EndsWithIgnoreCase(arguments.output, ".gir")) {
    return InvalidArgument("{}: the output's name ends in .gir or .dot",
                           Printable(arguments.output));
  }
  GRAFT_ASSIGN_OR_RETURN(const Optimised result, LoadAndOptimise(arguments));
  GRAFT_RETURN_IF_ERROR(
      draws ? WriteFileAtomically(
                  arguments.output,
                  std::array<std::string_view, 1>{Draw(result.graph)})
            : SaveModel(result.graph, arguments.output));
  return Report(result, arguments);
}

}  // namespace graft::tools
