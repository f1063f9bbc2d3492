#include "graft/passes/phase.h"

#include <algorithm>

#include "graft/ir/decoder_names.h"

namespace graft {
namespace {

constexpr int64_t kTypicalLength = 512;

}  // namespace

SymbolRanges RangesIn(const Graph& graph, const Phase& phase) {
  SymbolRanges ranges = graph.symbols;
  for (const auto& [name, limit] : phase.ranges) {
    Range& range = ranges[name];
    range = {std::clamp(limit.min, range.min, range.max),
             std::clamp(limit.max, range.min, range.max)};
  }
  return ranges;
}

std::vector<Phase> DefaultPhases(const Graph& graph, int64_t capacity) {
  const Value ids = graph.FindParameter(kInputIds);
  const std::vector<CachePair> caches = FindCachePairs(graph);
  if (!ids.valid() || graph.body.type(ids).rank() != 2 || caches.empty())
    return {Phase{}};
  Phase prompt{kPromptPhase, {}};
  for (const std::string& name :
       ElementCount(graph.body.type(caches[0].past).shape).Symbols()) {
    prompt.ranges[name] = {0, capacity};
  }
  Phase decode{kDecodePhase, prompt.ranges};
  const Dim& tokens = graph.body.type(ids).shape[1];
  if (tokens == 1) return {decode};
  if (tokens.AsSymbol() == nullptr) return {prompt};
  prompt.ranges[*tokens.AsSymbol()] = {1, capacity};
  decode.ranges[*tokens.AsSymbol()] = {1, 1};
  return {prompt, decode};
}

SymbolValues TypicalSizes(const Graph& graph, const SymbolRanges& ranges) {
  SymbolValues sizes;
  for (const Value input : graph.body.parameters()) {
    const Shape& shape = graph.body.type(input).shape;
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      for (const std::string& name : shape[axis].Symbols()) {
        const Range range = Dim::Symbol(name).Bounds(ranges);
        sizes.try_emplace(name, std::clamp(axis == 0 ? 1 : kTypicalLength,
                                           range.min, range.max));
      }
    }
  }
  return sizes;
}

}  // namespace graft
