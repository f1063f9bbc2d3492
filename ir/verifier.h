#pragma once

#include "graft/ir/graph.h"

namespace graft {

// Checks everything that other code assumes of a graph: operand order, types,
// arms, names of inputs and outputs, symbol ranges and the size limits. Safe on
// any Graph value.
absl::Status Verify(const Graph& graph);

}  // namespace graft
