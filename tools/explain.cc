// `graft explain` and `graft opt`.
#include <absl/strings/match.h>

#include <algorithm>

#include "graft/frontends/model_file.h"
#include "graft/frontends/open_files.h"
#include "graft/ir/support/file.h"
#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"
#include "graft/tools/commands.h"
#include "graft/tools/drawing.h"
#include "graft/tools/opt_onnx.h"
#include "graft/tools/output.h"
#include "graft/tools/rank_list.h"
#include "graft/tools/site_list.h"
#include "graft/tools/state_list.h"

namespace graft::tools {
namespace {

struct Optimised : Explanation {
  Graph graph;
  InputFiles files;

  int64_t fused() const {
    return std::count_if(remarks.begin(), remarks.end(),
                         [](const Remark& remark) { return remark.fused(); });
  }
};

absl::StatusOr<Optimised> LoadAndOptimise(const Arguments& arguments) {
  GRAFT_ASSIGN_OR_RETURN(const VerifyOptions request, ParseRequest(arguments));
  OptimiseOptions options{
      .target = arguments.target,
      .arm = request.arm,
      .capacity = arguments.capacity.value_or(kMaxSymbolValue),
      .sizes = request.sizes,
      .fusions = ChosenFusions(arguments),
      .observer = Dumper(arguments),
      .devices = arguments.devices,
      .split_keys = arguments.split_keys};
  GRAFT_ASSIGN_OR_RETURN(ChosenModel model, OpenChosenModel(arguments));
  options.inputs = model.inputs;
  GRAFT_ASSIGN_OR_RETURN(
      Explanation explanation,
      model.files.Checked(OptimiseFor(model.graph, options)));
  return Optimised{std::move(explanation), std::move(model.graph),
                   std::move(model.files)};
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

// Fusions of one phase and kind that came out alike share a row.
void PrintFusions(const std::vector<Remark>& fusions, bool all) {
  if (fusions.empty()) return;
  std::vector<std::string> keys;
  for (const Remark& remark : fusions) {
    const PhaseOutcome& outcome = remark.phases[0];
    keys.push_back(all ? std::to_string(keys.size())
                       : fmt::format("{} {} {} {}", outcome.phase, remark.kind,
                                     Choice(outcome),
                                     Name(outcome.decision.reason)));
  }
  std::vector<Row> rows = {{"phase", "other fusions", "each runs", "site"}};
  for (const Group& group : GroupByKey(keys)) {
    const Remark& first = fusions[group[0]];
    const PhaseOutcome& outcome = first.phases[0];
    Row& row = rows.emplace_back(
        Row{Printable(outcome.phase), Counted(group.size(), first.kind),
            Cell(fusions, group, 0), NameFirst(first.node, group.size())});
    if (!outcome.decision.admitted()) {
      row.back() += ": " + Printable(outcome.decision.text);
    } else if (all) {
      row.back() += ": " + Printable(first.description);
    }
  }
  fmt::print("\n");
  PrintTable(rows);
}

void PrintUnsupported(const std::vector<UnsupportedOp>& ops) {
  if (ops.empty()) return;
  std::vector<Row> rows = {{"unsupported op", "nodes", "the first"}};
  for (const UnsupportedOp& entry : ops) {
    rows.push_back({Printable(entry.op), std::to_string(entry.count),
                    Printable(entry.node + ": " + entry.reason)});
  }
  fmt::print("\n");
  PrintTable(rows);
  fmt::print("\nGraft cannot run these ops. It keeps them as they are.\n");
}

void PrintPacking(const std::optional<std::string>& why_unpacked) {
  if (!why_unpacked) return;
  if (why_unpacked->empty()) {
    fmt::print("\nAn engine packs the tokens of all requests into one step.\n");
  } else {
    fmt::print("\nAn engine runs one request at a time: {}.\n",
               Printable(*why_unpacked));
  }
}

absl::Status Report(const Optimised& result, const Arguments& arguments) {
  if (arguments.json) {
    fmt::print("{}\n", result.ToJson());
  } else {
    PrintSites(result, arguments.all);
    PrintFusions(result.fusions, arguments.all);
    PrintState(result.state, arguments.all);
    if (result.ranks) PrintRanks(*result.ranks, arguments.all);
    PrintPacking(result.why_unpacked);
    PrintUnsupported(result.unsupported);
  }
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
  if (absl::EndsWithIgnoreCase(arguments.output, ".onnx"))
    return OptimiseOnnx(arguments);
  const bool draws = absl::EndsWithIgnoreCase(arguments.output, ".dot");
  if (!draws && !absl::EndsWithIgnoreCase(arguments.output, ".gir")) {
    return InvalidArgument("{}: the output's name ends in .gir, .onnx or .dot",
                           Printable(arguments.output));
  }
  GRAFT_ASSIGN_OR_RETURN(const Optimised result, LoadAndOptimise(arguments));
  // A .gir file may be optimised in place, unless that rounds its weights.
  std::error_code ignored;
  const bool in_place =
      !draws && arguments.dtype.empty() && !arguments.weights &&
      absl::EndsWithIgnoreCase(arguments.model, ".gir") &&
      std::filesystem::equivalent(arguments.model, arguments.output, ignored);
  if (!in_place) GRAFT_RETURN_IF_ERROR(CheckOutput(arguments, result.files));
  if (!draws) GRAFT_RETURN_IF_ERROR(ReadWeights(result.graph, result.files));
  GRAFT_RETURN_IF_ERROR(
      draws ? WriteFileAtomically(
                  arguments.output,
                  std::array<std::string_view, 1>{Draw(result.graph)})
            : SaveModel(result.graph, arguments.output));
  return Report(result, arguments);
}

}  // namespace graft::tools
