// cuDNN's fused attention, which the benchmarks measure against.
#pragma once

#include <functional>
#include <string>

#include "graft/backends/cuda/gpu.h"

namespace graft::cuda {

// The version of the library, or why it is missing.
absl::StatusOr<std::string> CudnnVersion();

struct CudnnOperands {
  TensorRef query;  // [batch, heads, queries, d]; the others likewise.
  TensorRef key;
  TensorRef value;
  TensorRef output;
};

// Queues attention on operands of the planned types, shapes and strides.
using CudnnAttention = std::function<absl::Status(const CudnnOperands&)>;

// Unmasked f16 or bf16 attention, by the engine that cuDNN's heuristics prefer.
absl::StatusOr<CudnnAttention> PlanCudnnAttention(const Gpu& gpu,
                                                  const CudnnOperands& like,
                                                  float scale,
                                                  StreamHandle stream);

}  // namespace graft::cuda
