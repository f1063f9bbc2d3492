#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>

#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"
#include "graft/passes/convert_precision.h"
#include "graft/tools/commands.h"

namespace graft::tools {

absl::StatusOr<std::vector<int64_t>> ParseIntegers(const std::string& text) {
  std::vector<int64_t> numbers;
  const std::vector<std::string> words =
      absl::StrSplit(text, absl::ByAnyChar(",; \t\r\n[]()"), absl::SkipEmpty());
  for (const std::string& word : words) {
    if (!absl::SimpleAtoi(word, &numbers.emplace_back()))
      return InvalidArgument("{} is not a whole number", Quote(word));
  }
  return numbers;
}

absl::StatusOr<Graph> WithPrecision(Graph graph, const Arguments& arguments) {
  const std::optional<DType> dtype = EnumFromName<DType>(arguments.dtype);
  if (!dtype) return graph;
  return ConvertPrecision(graph, *dtype);
}

}  // namespace graft::tools
