#pragma once

#include "graft/backends/cuda/context/gpu.h"

namespace graft::cuda {

// Queues the copy of dense matrices [..., rows, columns] to `to`, each column
// after column.
absl::Status LaunchTranspose(Gpu& gpu, const TensorRef& matrices, void* to,
                             StreamHandle stream);

}  // namespace graft::cuda
