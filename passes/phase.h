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

// Whether each size is in its range.
bool Fits(const SymbolValues& sizes, const SymbolRanges& ranges);

// Each must be a size of the graph's inputs, which some phase allows.
absl::Status CheckSizes(const Graph& graph, std::span<const Phase> phases,
                        const SymbolValues& sizes);

// `phase` as the executor plans it for inputs of these sizes: a decoder fixes
// its batch, at 1 unless told, and any other graph all the sizes that are
// given.
Phase AsPlanned(const Graph& graph, Phase phase, const SymbolValues& sizes);

// Sizes for cost estimates: the least batch, and each length at its bound, or
// 512 if it has none.
SymbolValues TypicalSizes(const Graph& graph, const SymbolRanges& ranges);

}  // namespace graft
