// Quantises float weights by rounding, with no data to calibrate on.
#pragma once

#include "graft/ir/quantised.h"

namespace graft::quantised {

// Unsigned codes of 4 bits, with a scale and a minimum for each group.
RowSource RoundedToInt4(const Tensor& weights, int64_t axis, int64_t group);

// Codes of 8 bits, integers or fp8, with a scale for each row.
RowSource RoundedToBytes(const Tensor& weights, int64_t axis,
                         Codebook codebook);

}  // namespace graft::quantised
