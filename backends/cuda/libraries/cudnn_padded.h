// cuDNN's attention for lengths that vary.
#pragma once

#include "graft/backends/cuda/libraries/cudnn_attention.h"

namespace graft::cuda {

// A cuDNN plan holds exact shapes and strides. This one is for copies of the
// operands whose lengths are powers of two, and reads the true lengths from
// device memory.
class PaddedCudnn {
 public:
  // It also serves calls of the same batch with fewer queries or keys, if each
  // query sees a key.
  static absl::StatusOr<PaddedCudnn> Create(Cudnn& cudnn,
                                            const attention::Call& call);

  // The kernel that Launch takes.
  static KernelSource Source();
  int64_t workspace_bytes() const {
    return copy_bytes_ + library_.workspace_bytes;
  }

  absl::Status Launch(const Gpu& gpu, const Kernel& kernel,
                      const attention::Call& call, void* workspace,
                      StreamHandle stream) const;

 private:
  attention::Call padded_;
  int64_t copy_bytes_ = 0;
  CudnnPlan<attention::Call> library_;
};

}  // namespace graft::cuda
