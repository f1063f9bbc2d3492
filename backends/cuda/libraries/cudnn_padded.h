// cuDNN's attention for lengths that vary.
#pragma once

#include "graft/backends/cuda/libraries/cudnn_attention.h"
#include "graft/backends/cuda/plan/launches.h"

namespace graft::cuda {

// A cuDNN plan holds exact shapes and strides. This one is for copies of the
// operands whose lengths are powers of two, and reads the true lengths from
// device memory. It also serves calls of the same batch with fewer queries or
// keys, if each query sees a key.
absl::StatusOr<Launches> PlanPaddedCudnn(Cudnn& cudnn,
                                         const attention::Call& call);

// The kernel that makes the copies.
KernelSource PaddingSource();

}  // namespace graft::cuda
