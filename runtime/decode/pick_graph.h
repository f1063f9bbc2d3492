// The graphs that pick the next column of tokens from a step's logits.
#pragma once

#include "graft/runtime/decode/step_graph.h"

namespace graft {

// Makes the step end with the pick.
absl::Status AddPick(StepGraph& step);

// Only that pick, over the same buffers.
absl::StatusOr<StepGraph> MakePickGraph(const StepGraph& step);

// Follows either, and picks again under a repetition penalty, unless the first
// pick gave no token. It adds its token to those that have been seen.
absl::StatusOr<StepGraph> MakePenalisedPickGraph(const StepGraph& step);

}  // namespace graft
