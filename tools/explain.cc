// `graft explain` and `graft opt`.
#include <absl/strings/numbers.h>

#include <algorithm>

#include "graft/backends/catalog.h"
#include "graft/frontends/model_file.h"
#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"
#include "graft/runtime/devices.h"
#include "graft/tools/commands.h"
#include "graft/tools/output.h"

namespace graft::tools {
namespace {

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
  constexpr std::string_view kPrefix = "cuda:sm_";
  int sm = 0;
  if (!target.starts_with(kPrefix) ||
      !absl::SimpleAtoi(target.substr(kPrefix.size()), &sm) || sm < 10) {
    return InvalidArgument(
        "target {} is not auto, cpu, cuda or of the form cuda:sm_90",
        Quote(target));
  }
  return FuseOptions{Backend::kCuda, {BuiltinKernels(), {TypicalGpu(sm)}}};
}

absl::StatusOr<Optimised> LoadAndOptimise(const Arguments& arguments) {
  GRAFT_ASSIGN_OR_RETURN(FuseOptions options, OptionsFor(arguments.target));
  Optimised result{.target = arguments.target == "auto"
                                 ? std::string(Name(options.backend))
                                 : arguments.target};
  GRAFT_ASSIGN_OR_RETURN(result.graph, LoadModel(arguments.model));
  GRAFT_ASSIGN_OR_RETURN(result.graph,
                         WithPrecision(std::move(result.graph), arguments));
  options.arm = arguments.policy();
  options.phases =
      DefaultPhases(result.graph, arguments.capacity.value_or(kMaxSymbolValue));
  GRAFT_ASSIGN_OR_RETURN(result.remarks, FuseAttention(result.graph, options));
  return result;
}

// The phase that speaks for a site: one that declined it, else the last.
const PhaseOutcome& Verdict(const Remark& remark) {
  return *std::find_if(
      remark.phases.begin(), remark.phases.end() - 1,
      [](const PhaseOutcome& outcome) { return !outcome.decision.admitted(); });
}

template <class T>
Json OrNull(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

Json OrNull(const std::string& text) {
  return text.empty() ? Json() : Json(text);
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
    Json site = {{"node", remark.node},
                 {"kind", remark.kind},
                 {"fused", remark.fused()}};
    site.update(ToJson(Verdict(remark)));
    site["description"] = OrNull(remark.description);
    for (const PhaseOutcome& outcome : remark.phases) {
      Json& phase = site["phases"][outcome.phase] = {
          {"arm", outcome.arm},
          {"fused_us", OrNull(outcome.fused_us)},
          {"decomposed_us", OrNull(outcome.decomposed_us)}};
      phase.update(ToJson(outcome));
    }
    sites.push_back(std::move(site));
  }
  return {{"target", result.target}, {"sites", sites}};
}

std::string Cell(const PhaseOutcome& outcome) {
  if (!outcome.decision.admitted()) return "no arm 1";
  std::string cell = outcome.arm == 1 ? outcome.kernel : "arm 0";
  if (!outcome.fused_us || !outcome.decomposed_us) return cell;
  return fmt::format("{} ({:.0f} vs {:.0f} us)", cell, *outcome.fused_us,
                     *outcome.decomposed_us);
}

void PrintSites(const Optimised& result) {
  if (result.remarks.empty()) return fmt::print("No attention found.\n");
  std::vector<Row> rows = {{"site", "attention"}};
  for (const PhaseOutcome& outcome : result.remarks[0].phases)
    rows[0].push_back(outcome.phase);
  // Layers usually fail alike, so each cause is told once.
  std::map<std::string, std::vector<std::string>> causes;
  bool estimated = false;
  for (const Remark& remark : result.remarks) {
    Row& row = rows.emplace_back(
        Row{Printable(remark.node),
            remark.description.empty() ? "near miss" : remark.description});
    for (const PhaseOutcome& outcome : remark.phases)
      row.push_back(Cell(outcome));
    const Decision& decision = Verdict(remark).decision;
    estimated = estimated || Verdict(remark).fused_us.has_value();
    if (decision.admitted()) continue;
    causes[fmt::format("{}\n  Remedy: {}", Printable(decision.text),
                       decision.remedy)]
        .push_back(
            Printable(decision.node.empty() ? remark.node : decision.node));
  }
  PrintTable(rows);
  fmt::print("\n{} of {} sites have a fused arm for {}.{}\n", result.fused(),
             result.remarks.size(), result.target,
             estimated ? " Times are estimates: fused vs decomposed." : "");
  for (const auto& [cause, nodes] : causes) {
    fmt::print(
        "At {}{}: {}\n", nodes[0],
        nodes.size() > 1 ? fmt::format(" and {} more", nodes.size() - 1) : "",
        cause);
  }
}

absl::Status Report(const Optimised& result, const Arguments& arguments) {
  arguments.json ? PrintJson(ToJson(result)) : PrintSites(result);
  if (!arguments.require_fused ||
      (result.fused() > 0 && result.fused() == std::ssize(result.remarks)))
    return absl::OkStatus();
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
  GRAFT_ASSIGN_OR_RETURN(const Optimised result, LoadAndOptimise(arguments));
  GRAFT_RETURN_IF_ERROR(SaveModel(result.graph, arguments.output));
  return Report(result, arguments);
}

}  // namespace graft::tools
