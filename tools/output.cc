#include "graft/tools/output.h"

#include <absl/strings/ascii.h>

#include <algorithm>

#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"

namespace graft::tools {

void PrintJson(const Json& json) { fmt::print("{}\n", Dump(json)); }

std::string AsUtf8(const std::string& text) { return Json::parse(Dump(text)); }

double Median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

void PrintTable(const std::vector<Row>& rows) {
  std::vector<size_t> widths;
  for (const Row& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (size_t i = 0; i < row.size(); ++i)
      widths[i] = std::max(widths[i], row[i].size());
  }
  for (const Row& row : rows) {
    std::string line;
    for (size_t i = 0; i < row.size(); ++i)
      line += row[i] + std::string(widths[i] + 2 - row[i].size(), ' ');
    absl::StripTrailingAsciiWhitespace(&line);
    fmt::print("{}\n", line);
  }
}

std::string Printable(const std::string& name) {
  return std::any_of(name.begin(), name.end(), absl::ascii_iscntrl)
             ? Quote(name)
             : name;
}

}  // namespace graft::tools
