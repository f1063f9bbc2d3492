#pragma once

#include <span>

#include "graft/ir/graph.h"

namespace graft {

// Replaces casts, concatenations, permutations and elementwise ops of
// `weights`, which are constant nodes, by deferred constants. Each is computed
// once, when it is looked at, piece by piece and with no tensors in between.
// Layout ops stay where they need no copy.
Region FoldWeights(Region body, std::span<const int> weights);

}  // namespace graft
