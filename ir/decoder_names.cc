#include "graft/ir/decoder_names.h"

namespace graft {

std::vector<CachePair> FindCachePairs(const Graph& graph) {
  std::vector<CachePair> pairs;
  for (const Value past : graph.body.parameters()) {
    const std::string& name = graph.body.node(past).name;
    if (!name.starts_with(kPastPrefix)) continue;
    const std::string present_name = PresentName(name);
    if (const Value present = graph.FindResult(present_name); present.valid()) {
      pairs.push_back({name, present_name, past, present});
    }
  }
  return pairs;
}

std::string PresentName(std::string_view past) {
  return std::string(kPresentPrefix).append(past.substr(kPastPrefix.size()));
}

std::string PastName(std::string_view present) {
  return std::string(kPastPrefix).append(present.substr(kPresentPrefix.size()));
}

Value FindDecoderInput(const Graph& graph, std::string_view name) {
  const bool joint = graph.FindParameter(kDecoderInputIds).valid();
  return graph.FindParameter(
      std::string(joint ? kDecoderPrefix : "").append(name));
}

bool NeedsEncoder(const Graph& graph) {
  return graph.FindParameter(kDecoderInputIds).valid() ||
         graph.FindParameter(kEncoderStates).valid();
}

}  // namespace graft
