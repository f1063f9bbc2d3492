// What it takes to work inside a CUDA program that brings only a stream. These
// exist in every build, and are thread-safe.
#pragma once

#include "graft/backends/device.h"

namespace graft::cuda {

// The GPU of this thread's context, as cudaSetDevice chose it; else the first.
absl::StatusOr<int> CurrentGpu();

// Memory for the work that is queued on `stream` while the buffer lives.
// The contents are undefined. In a capture it stays with the graph, and adds no
// node to it unless it is large.
absl::StatusOr<Buffer> AllocateOnStream(int ordinal, int64_t bytes,
                                        void* stream);

// Queues the rounding of f32 values into a dense f16 or bf16 tensor.
absl::Status RoundToHalf(int ordinal, const float* from, const TensorRef& to,
                         void* stream);

// That kernel's source. Only a build with CUDA defines it.
std::string RoundToHalfSource(DType dtype);

}  // namespace graft::cuda
