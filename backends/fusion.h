// The built-in kernels of fused ops, as data that needs no CUDA.
#pragma once

#include <vector>

#include "graft/ir/fused.h"

namespace graft {

inline constexpr int kMaxProjectionRows = 128;

// A device takes the first of a kind that it can run. For most kinds the CPU's
// goes through the region, op by op, which saves nothing but checks the same
// program without a GPU.
std::vector<FusedKernel> BuiltinFusedKernels();

}  // namespace graft
