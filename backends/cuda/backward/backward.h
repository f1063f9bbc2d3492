// Launches the gradients of attention, by the kernel that the call names.
#pragma once

#include "graft/backends/cuda/backward/backward_config.h"
#include "graft/backends/cuda/backward/launch.h"
#include "graft/backends/cuda/libraries/cudnn_attention.h"

namespace graft::cuda {

// Overrides for the tuning sweep, by Pass.
using BackwardTuning = std::array<std::optional<BackwardBlock>, 2>;

class BackwardPlan {
 public:
  // It serves every call that differs from this one only in its addresses, if
  // those are as well aligned. Graft's own kernels need no GPU here. One of
  // them stands in for cuDNN if that is null or refuses the call, and the mma
  // kernel for Hopper's if the copy engine cannot read an input.
  BackwardPlan(const attention::BackwardCall& call, const GpuLimits& limits,
               Cudnn* cudnn, const BackwardTuning& tuning = {});

  // The kernels that Launch takes. They are the same for all lengths above 0.
  std::vector<KernelSource> Sources() const;
  bool uses_cudnn() const { return library_.has_value(); }
  const BackwardConfig& config(Pass pass) const {
    return configs_[static_cast<size_t>(pass)];
  }

  int64_t workspace_bytes() const;
  // The workspace is aligned to 256 bytes and may hold anything.
  absl::Status Launch(const Gpu& gpu, std::span<const Kernel> kernels,
                      const attention::BackwardCall& call, void* workspace,
                      StreamHandle stream) const;

 private:
  BackwardLaunch Describe(const attention::BackwardCall& call, Pass pass,
                          const GpuLimits& limits, void* workspace) const;

  std::optional<CudnnPlan<attention::BackwardCall>> library_;
  std::array<BackwardConfig, 2> configs_;
  int splits_ = 1;
  int summary_pitch_ = 0;
  // The workspace holds Hopper's counter, the summaries, then the partials.
  int64_t summary_bytes_ = 0;
  int64_t partial_bytes_ = 0;
};

}  // namespace graft::cuda
