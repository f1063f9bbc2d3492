#pragma once

#include <string>
#include <vector>

#include "graft/ir/graph.h"

namespace graft {

inline constexpr const char* kPromptPhase = "prompt";
inline constexpr const char* kDecodePhase = "decode";
inline constexpr const char* kRunPhase = "run";

// One way to run a graph: a name, and bounds on its symbolic sizes.
struct Phase {
  std::string name = kRunPhase;
  SymbolRanges ranges;
};

// The graph's own ranges, narrowed by the phase's.
SymbolRanges RangesIn(const Graph& graph, const Phase& phase);

// "prompt" and "decode" for a decoder with a cache, else "run". No size of a
// decoder exceeds `capacity`.
std::vector<Phase> DefaultPhases(const Graph& graph,
                                 int64_t capacity = kMaxSymbolValue);

// Sizes for cost estimates: a batch of 1 and lengths of 512, or the nearest
// that the ranges allow.
SymbolValues TypicalSizes(const Graph& graph, const SymbolRanges& ranges);

}  // namespace graft
