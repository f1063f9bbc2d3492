#include "graft/tools/opt_onnx.h"

#include <absl/strings/match.h>

#include <algorithm>

#include "graft/ir/support/status.h"
#include "graft/runtime/onnx/splice.h"
#include "graft/tools/output.h"
#include "graft/tools/site_list.h"

namespace graft::tools {
namespace {

// What would shape a graph of Graft's own must not be dropped unnoticed.
absl::Status CheckSpliceFlags(const Arguments& arguments) {
  if (!absl::EndsWithIgnoreCase(arguments.model, ".onnx")) {
    return InvalidArgument("{}: only an .onnx model can be written as one",
                           Printable(arguments.model));
  }
  for (const auto& [flag, given] :
       {std::pair{"--dtype", !arguments.dtype.empty()},
        {"--weights", arguments.weights.has_value()},
        {"--capacity", arguments.capacity.has_value()},
        {"--inputs", arguments.inputs.has_value()},
        {"--size", !arguments.sizes.empty()},
        {"--dump-after", !arguments.dump_after.empty()}}) {
    if (given)
      return InvalidArgument("{} does not go with an .onnx output", flag);
  }
  return absl::OkStatus();
}

std::string SpliceOutcome(const SpliceRemark& site) {
  if (site.decision.admitted()) return "spliced";
  return site.was_fused ? "one op already" : "left alone";
}

void PrintSplices(const SpliceReport& report, bool all) {
  const std::vector<SpliceRemark>& sites = report.sites;
  if (sites.empty()) return fmt::print("No attention found.\n");
  std::vector<std::string> keys;
  std::vector<Refusal> refusals;
  for (const SpliceRemark& site : sites) {
    const int number = static_cast<int>(keys.size());
    if (!site.fused()) refusals.push_back({number, site.node, site.decision});
    keys.push_back(all || sites.size() <= kMostSingleRows
                       ? std::to_string(number)
                       : SpliceOutcome(site) + site.description);
  }
  std::vector<Row> rows = {{"#", "site", "result", "attention"}};
  for (const Group& group : GroupByKey(keys)) {
    const SpliceRemark& first = sites[group[0]];
    rows.push_back({ListNumbers(group), NameFirst(first.node, group.size()),
                    SpliceOutcome(first),
                    first.description.empty() ? "near miss"
                                              : Printable(first.description)});
  }
  PrintTable(rows);
  fmt::print("\nSpliced {} of {}.",
             std::ranges::count_if(sites, &Decision::admitted,
                                   &SpliceRemark::decision),
             Counted(sites.size(), "site"));
  if (report.opset != report.opset_before)
    fmt::print(" The opset went from {} to {}.", report.opset_before,
               report.opset);
  if (std::ranges::any_of(sites, [](const SpliceRemark& site) {
        return site.decision.admitted() && site.capped;
      })) {
    fmt::print(
        "\nONNX Runtime's CPU kernel is slow with a softcap. For it, keep such "
        "sites with --arm SITES=decomposed.");
  }
  fmt::print("\n{}", ListRefusals(refusals, all));
}

}  // namespace

absl::Status OptimiseOnnx(const Arguments& arguments) {
  GRAFT_RETURN_IF_ERROR(CheckSpliceFlags(arguments));
  GRAFT_ASSIGN_OR_RETURN(const VerifyOptions request, ParseRequest(arguments));
  GRAFT_RETURN_IF_ERROR(CheckOutput(arguments, {}));
  const bool quiet = WritesToStdout(arguments);
  GRAFT_ASSIGN_OR_RETURN(
      const SpliceReport report,
      SpliceAttention(arguments.model, arguments.output, request.arm));
  if (arguments.json) {
    fmt::print("{}\n", report.ToJson());
  } else if (!quiet) {
    PrintSplices(report, arguments.all);
  }
  const int64_t fused =
      std::ranges::count_if(report.sites, &SpliceRemark::fused);
  if (!arguments.require_fused ||
      (fused > 0 && fused == std::ssize(report.sites)))
    return absl::OkStatus();
  return absl::DataLossError(
      fmt::format("--require-fused: {} of {} sites are one op", fused,
                  report.sites.size()));
}

}  // namespace graft::tools
