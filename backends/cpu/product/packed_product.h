#pragma once

#include "graft/backends/cpu/product/chosen_rows.h"
#include "graft/ir/dequantize.h"

namespace graft::cpu {

// `weights` are the op's operands: dense, and with panels of kPanelRows.
void MultiplyPacked(const ChosenRows& chosen, const Dequantize& op,
                    std::span<const TensorRef> weights);

}  // namespace graft::cpu
