// Follows the tokens so far through ops that keep them apart.
#pragma once

#include <optional>
#include <span>

#include "graft/ir/graph.h"

namespace graft {

// A value of a one-token step with a part for each of the past + 1 tokens so
// far, which no later token changes. It is told by its stride: the elements, in
// row-major order, from one token's to the next's.
using HistoryStride = std::optional<int64_t>;

// That of a value whose tokens are a whole axis.
HistoryStride StrideOfAxis(const Shape& shape, int64_t axis);

// That of the node's result. Operands without a stride must be the same for all
// tokens and all steps.
HistoryStride StrideOfResult(const Region& region, const Node& node,
                             std::span<const HistoryStride> operands);

}  // namespace graft
