// The kernel of a projection: it streams the weights once for up to 8 rows.
#pragma once

#include "graft/backends/cuda/codegen.h"

namespace graft::cuda {

GeneratedKernel GenerateProjection(const Step& step, const Program& program,
                                   const GpuLimits& limits);

// Queues the copy of a row-major matrix to `to`, column after column.
absl::Status LaunchTranspose(Gpu& gpu, const TensorRef& matrix, void* to,
                             StreamHandle stream);

}  // namespace graft::cuda
