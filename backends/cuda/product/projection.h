// The kernel of a projection: it streams the weights once for all the rows.
#pragma once

#include "graft/backends/cuda/codegen/codegen.h"

namespace graft::cuda {

GeneratedKernel GenerateProjection(const Instruction& instruction,
                                   const Program& program,
                                   const DeviceInfo& gpu);

}  // namespace graft::cuda
