// Chains that need no coordinates: a kernel can take them a few rows at a time.
#pragma once

#include "graft/ir/graph.h"

namespace graft {

// Whether the node sums so few floats that a thread can take all the terms, as
// of the experts that a token has chosen.
bool IsShortSum(const Region& region, const Node& node);

// Whether a few rows of this length fit a cache.
bool IsRowLength(const Dim& length);

// An elementwise op that computes in f32, a cast that f32 can carry, or a sum
// or mean of such rows.
bool IsRowOp(const Region& region, const Node& node);

// The length of the rows for which some op gives one element each, or else 1.
Dim RowLength(const Region& region);

// Whether the region has only row ops, on parameters and scalar constants, and
// all its reductions are along the same rows.
bool IsRowChain(const Region& region);

}  // namespace graft
