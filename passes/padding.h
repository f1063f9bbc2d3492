#pragma once

#include "graft/ir/graph.h"

namespace graft {

// Whether a decoder's inputs let it take rows that are padded on the left, and
// if not, what it lacks: it must hide keys by its attention_mask, and learn
// each row's positions.
absl::Status CheckTakesPadding(const Graph& decoder);

}  // namespace graft
