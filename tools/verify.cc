// `graft verify`.
#include <algorithm>
#include <cmath>

#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"
#include "graft/tools/commands.h"
#include "graft/tools/output.h"
#include "graft/tools/site_list.h"

namespace graft::tools {
namespace {

struct Tally {
  size_t checks = 0;  // One for each kernel at each site in each phase.
  size_t failures = 0;
  size_t unfused = 0;
  bool has_attention = false;
  std::string first_failure;

  explicit Tally(const std::vector<PhaseReport>& phases) {
    for (const PhaseReport& phase : phases) {
      has_attention |= !phase.sites.empty();
      for (const SiteReport& site : phase.sites) Add(phase, site);
      for (const SiteReport& site : phase.fusions) Add(phase, site);
    }
  }

  void Add(const PhaseReport& phase, const SiteReport& site) {
    unfused += site.arms.empty() ? 1 : 0;
    for (const ArmReport& arm : site.arms) {
      checks += arm.kernel.empty() ? 0 : 1;
      if (arm.passed || ++failures > 1) continue;
      first_failure = fmt::format(
          "{} at site {} ({}) in the {} phase, {}", arm.kernel, site.site,
          Printable(site.node), phase.phase,
          site.nan_share == 1
              ? "where every result is NaN even in fp64; give it other inputs"
              : fmt::format("with error {:.1e} where {:.1e} is allowed",
                            std::max(arm.max_error, arm.relative_error),
                            site.tolerance));
    }
  }
};

// The worst errors and the median time of one arm over a group.
ArmReport Summary(std::span<const SiteReport> sites, const Group& group,
                  size_t arm) {
  ArmReport summary = sites[group[0]].arms[arm];
  std::vector<double> times;
  for (const int i : group) {
    const ArmReport& one = sites[i].arms[arm];
    summary.max_error = std::max(summary.max_error, one.max_error);
    summary.relative_error =
        std::max(summary.relative_error, one.relative_error);
    times.push_back(one.microseconds);
  }
  summary.microseconds = Median(times);
  return summary;
}

std::string Verdict(const SiteReport& site, const ArmReport& arm) {
  if (!arm.passed) return "FAILED";
  const bool close =
      std::max(arm.max_error, arm.relative_error) <= site.tolerance;
  if (arm.kernel.empty()) return close ? "" : "imprecise";
  return close ? "ok" : "ok, like arm 0";
}

void AddRows(std::span<const SiteReport> sites, const Group& group,
             bool numbered, std::vector<Row>& rows) {
  const SiteReport& site = sites[group[0]];
  Group numbers;
  for (const int i : group) numbers.push_back(sites[i].site);
  Row head = {
      numbered ? ListNumbers(numbers) : Counted(group.size(), site.kind),
      NameFirst(site.node, group.size())};
  if (site.arms.empty()) return rows.push_back({head[0], head[1], "no arm 1"});
  for (size_t i = 0; i < site.arms.size(); ++i) {
    const ArmReport arm = Summary(sites, group, i);
    Row& row = rows.emplace_back(i == 0 ? head : Row(head.size()));
    row.insert(
        row.end(),
        {i == 0 ? "arm 0" : arm.kernel, fmt::format("{:.1e}", arm.max_error),
         fmt::format("{:.1e}", arm.relative_error),
         fmt::format("{:.1e}", site.tolerance),
         fmt::format("{:.1f}", arm.microseconds), Verdict(site, arm)});
  }
}

// Returns whether a row stands for several sites.
bool PrintPhase(const PhaseReport& phase, bool all) {
  fmt::print("Phase {}, on {} inputs{}{}\n", phase.phase,
             phase.made_up ? "made-up" : "the given",
             phase.sizes.empty() ? "" : ": ",
             Join(phase.sizes, ", ", [](const auto& size) {
               return fmt::format("{}={}", Printable(size.first), size.second);
             }));
  std::vector<std::string> keys;
  Group spoiled;
  for (const SiteReport& site : phase.sites) {
    const bool single =
        all || phase.sites.size() <= kMostSingleRows || !site.passed();
    keys.push_back(single ? std::to_string(site.site)
                          : site.description +
                                Join(site.arms, ",", [](const ArmReport& arm) {
                                  return " " + arm.kernel;
                                }));
    if (site.nan_share > 0) spoiled.push_back(site.site);
  }
  const std::vector<Group> groups = GroupByKey(keys);
  std::vector<Row> rows = {{"#", "site", "arm", "max error", "relative",
                            "allowed", "time (us)", "check"}};
  for (const Group& group : groups) AddRows(phase.sites, group, true, rows);
  std::vector<std::string> kinds;
  kinds.reserve(phase.fusions.size());
  for (const SiteReport& site : phase.fusions) {
    kinds.push_back(all || !site.passed()
                        ? std::to_string(site.site)
                        : fmt::format("{} {}", site.kind, site.tolerance));
  }
  const std::vector<Group> others = GroupByKey(kinds);
  for (const Group& group : others) AddRows(phase.fusions, group, false, rows);
  PrintTable(rows);
  if (!spoiled.empty()) {
    fmt::print(
        "Some results are NaN even in fp64, and so prove little: at {}.\n",
        ListNumbers(spoiled));
  }
  fmt::print("\n");
  return groups.size() < keys.size() || others.size() < kinds.size();
}

void PrintReport(const std::vector<PhaseReport>& phases,
                 const std::string& device, bool all) {
  if (phases[0].sites.empty() && Tally(phases).checks == 0)
    return fmt::print("No site to check.\n");
  bool grouped = false;
  std::vector<Remark> remarks;
  for (const PhaseReport& phase : phases) {
    grouped |= PrintPhase(phase, all);
    for (const SiteReport& site : phase.sites) {
      remarks.resize(std::max<size_t>(remarks.size(), site.site + 1));
      remarks[site.site].node = site.node;
      remarks[site.site].phases.push_back({phase.phase, site.decision});
    }
  }
  const Tally tally(phases);
  if (tally.checks == 0) {
    fmt::print("Nothing was checked: no site has a fused arm on {}.\n", device);
  } else {
    fmt::print("{} of {} passed on {}. Errors are against arm 0 in fp64.\n",
               tally.checks - tally.failures, Counted(tally.checks, "check"),
               device);
  }
  if (grouped) {
    fmt::print(
        "A row of several sites has their worst errors and median time; "
        "--all lists each.\n");
  }
  fmt::print("{}", ListRefusals(RefusalsIn(remarks), all));
}

}  // namespace

absl::Status VerifyArms(const Arguments& arguments) {
  GRAFT_ASSIGN_OR_RETURN(VerifyOptions options, ParseRequest(arguments));
  GRAFT_ASSIGN_OR_RETURN(const std::shared_ptr<Device> device,
                         ChosenDevice(arguments));
  GRAFT_ASSIGN_OR_RETURN(const ChosenModel model, ReadChosenModel(arguments));
  const Graph& graph = model.graph;
  options.inputs = model.inputs;
  options.fusions = ChosenFusions(arguments);
  options.phases =
      DefaultPhases(graph, arguments.capacity.value_or(kMaxSymbolValue));
  GRAFT_ASSIGN_OR_RETURN(const std::vector<PhaseReport> phases,
                         VerifySites(graph, device, options));
  const DeviceInfo& where = Describe(*device);
  arguments.json ? fmt::print("{}\n", ToJson(phases, where))
                 : PrintReport(phases, where.ToString(), arguments.all);
  const Tally tally(phases);
  if (tally.failures > 0) {
    return absl::DataLossError(fmt::format("{} failed; the first is {}",
                                           Counted(tally.failures, "check"),
                                           tally.first_failure));
  }
  if (arguments.require_fused && (!tally.has_attention || tally.unfused > 0)) {
    return absl::DataLossError(tally.unfused > 0
                                   ? "--require-fused: a site has no fused arm"
                                   : "--require-fused: there is no site");
  }
  return absl::OkStatus();
}

}  // namespace graft::tools
