#include "graft/tools/state_list.h"

#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"
#include "graft/tools/output.h"
#include "graft/tools/site_list.h"

namespace graft::tools {

void PrintState(const StateTable& table, bool all) {
  if (table.empty()) return;
  const auto kind_of = [](const StateTensor& tensor) {
    return tensor.kind == StateKind::kWindowed
               ? fmt::format("windowed ({})", tensor.window)
               : std::string(Name(tensor.kind));
  };
  std::vector<std::string> keys;
  for (const StateTensor& tensor : table)
    keys.push_back(all ? tensor.name
                       : kind_of(tensor) + tensor.type.ToString());
  std::vector<Row> rows = {{"state", "each is", "bytes", "input"}};
  for (const Group& group : GroupByKey(keys)) {
    const StateTensor& first = table[group[0]];
    rows.push_back({fmt::format("{} {}", group.size(), kind_of(first)),
                    first.type.ToString(), std::to_string(first.bytes),
                    NameFirst(first.name, group.size())});
  }
  fmt::print("\n");
  PrintTable(rows);
}

}  // namespace graft::tools
