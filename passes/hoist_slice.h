#pragma once

#include "graft/ir/graph.h"

namespace graft {

// If that result of the graph is a slice, computes only the slice: it moves up
// through the ops that treat each index of its axis alone and whose results
// nothing else reads. Those are elementwise and layout ops, work along other
// axes, and products with weights. The arithmetic of each element stays.
absl::StatusOr<Graph> HoistSlice(const Graph& graph, int result);

}  // namespace graft
