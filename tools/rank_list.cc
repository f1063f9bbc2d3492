#include "graft/tools/rank_list.h"

#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"
#include "graft/tools/output.h"
#include "graft/tools/site_list.h"

namespace graft::tools {
namespace {

void PrintSplits(const RankReport& report, bool all) {
  std::vector<std::string> keys;
  keys.reserve(report.splits.size());
  for (const Split& split : report.splits)
    keys.push_back(all ? split.node
                       : fmt::format("{} {} {}", Name(split.kind), split.extent,
                                     split.share));
  std::vector<Row> rows = {{"split", "a rank has", "joined by", "at"}};
  for (const Group& group : GroupByKey(keys)) {
    const Split& first = report.splits[group[0]];
    rows.push_back(
        {fmt::format("{} x {}", group.size(), Name(first.kind)),
         fmt::format(
             "{} of {}{}", first.share, first.extent,
             first.share * report.ranks > first.extent ? ", overlapping" : ""),
         first.sums() ? "all-reduce" : "all-gather",
         NameFirst(first.node, group.size())});
  }
  PrintTable(rows);
}

}  // namespace

void PrintRanks(const RankReport& report, bool all) {
  fmt::print("\n");
  if (report.splits.empty()) {
    fmt::print("No weights can be split, so each rank runs the whole model.\n");
  } else {
    PrintSplits(report, all);
  }
  const int64_t state = BytesOf(report.state);
  fmt::print(
      "\nEach of {} ranks holds {} of the {} of weights{}{}.\n", report.ranks,
      BytesText(report.weight_bytes), BytesText(report.whole_weight_bytes),
      state > 0 ? fmt::format(", and {} of state", BytesText(state)) : "",
      report.memory_bytes
          ? fmt::format("; it has {}", BytesText(*report.memory_bytes))
          : "");
  if (report.key_parts > 1)
    fmt::print("Groups of {} ranks divide the keys of their cache.\n",
               report.key_parts);
  fmt::print("For a token it sends {} bytes, in {} and {}.\n",
             report.sent_bytes, Counted(report.all_reduces, "all-reduce"),
             Counted(report.all_gathers, "all-gather"));
}

}  // namespace graft::tools
