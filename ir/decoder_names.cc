#include "graft/ir/decoder_names.h"

namespace graft {

std::vector<CachePair> FindCachePairs(const Graph& graph) {
  constexpr std::string_view kPast = "past_key_values.";
  std::vector<CachePair> pairs;
  for (const Value past : graph.body.parameters()) {
    const std::string& name = graph.body.node(past).name;
    if (!name.starts_with(kPast)) continue;
    const std::string present_name = "present." + name.substr(kPast.size());
    if (const Value present = graph.FindResult(present_name); present.valid()) {
      pairs.push_back({name, present_name, past, present});
    }
  }
  return pairs;
}

}  // namespace graft
