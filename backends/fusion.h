// The built-in kernels of fused ops, as data that needs no CUDA.
#pragma once

#include <vector>

#include "graft/ir/fused.h"

namespace graft {

inline constexpr int kMaxProjectionRows = 8;

// A GPU has a kernel for each kind. The CPU runs a fused op through its region,
// op by op, which saves nothing but checks the same program without a GPU.
std::vector<FusedKernel> BuiltinFusedKernels();

}  // namespace graft
