// Wraps a decoder in the rest of a greedy step, so that the whole step runs on
// the device: it reads its tokens, and writes the next one after them.
#pragma once

#include <vector>

#include "graft/backends/lowering.h"

namespace graft {

// The step's only symbols: tokens already in the cache, and tokens it adds.
inline constexpr const char* kPastSymbol = "past";
inline constexpr const char* kNewSymbol = "new";

struct StepGraph {
  // The first two of `buffers`; the caches follow.
  static constexpr int kTokens = 0;
  static constexpr int kLogits = 1;

  Graph graph;
  std::vector<Type> buffers;
  LoweringOptions layout;
  int64_t capacity = 0;  // The one asked for, unless the model fixes its own.
  bool has_cache = false;
};

// The model's cache either grows, by joining new keys on, or has a fixed size.
// A model without one is run on the whole sequence at every step.
absl::StatusOr<StepGraph> MakeStepGraph(const Graph& model, int64_t capacity);

}  // namespace graft
