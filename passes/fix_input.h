#pragma once

#include <absl/status/statusor.h>

#include <string_view>

#include "graft/ir/graph.h"

namespace graft {

// The graph with a constant in place of an input. An `if` that is decided by
// that gives way to its region, and what the region checks of the sizes becomes
// true of the graph's.
absl::StatusOr<Graph> FixInput(const Graph& graph, std::string_view name,
                               const Tensor& value);

}  // namespace graft
