#pragma once

#include "graft/ir/graph.h"

namespace graft {

// Exporters replace every NaN of a softmax by zero, for the sake of rows that
// see no key. That also hides scores that have overflowed. This narrows such
// guards, in both arms, to rows whose scores are all -inf, so that an overflow
// reaches the results as NaN. It comes after recognition.
absl::StatusOr<Graph> ExposeOverflow(const Graph& graph);

}  // namespace graft
