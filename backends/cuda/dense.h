// Launches attention over dense tensors, by the kernel that the call names.
#pragma once

#include <optional>

#include "graft/backends/cuda/flash/flash.h"
#include "graft/backends/cuda/libraries/cudnn_padded.h"

namespace graft::cuda {

class DensePlan {
 public:
  // Graft's own kernels serve every call that differs from this one only in
  // smaller sizes or better alignment, and need no GPU here. One of them stands
  // in for cuDNN if that is null or refuses the call.
  DensePlan(const attention::Call& call, const GpuLimits& limits, Cudnn* cudnn,
            const FlashTuning& tuning = {});

  // The kernels that Launch takes. The functions are those of FlashSource.
  std::vector<KernelSource> Sources(
      std::string_view append_functions = "") const;
  bool uses_cudnn() const { return library_ || padded_; }
  const FlashConfig& config() const { return config_; }
  const FlashGrid& grid() const { return planned_; }

  // Enough for the planned call itself.
  int64_t workspace_bytes() const;
  // The workspace is aligned to 256 bytes and may hold anything. Given scratch
  // with counters, Graft's own kernels need none. `append` is for a kernel
  // that has the functions of flash/append.cuh.
  absl::Status Launch(const Gpu& gpu, std::span<const Kernel> kernels,
                      const attention::Call& call, void* workspace,
                      FlashScratch scratch, StreamHandle stream,
                      const std::optional<StepParams>& append = {}) const;

 private:
  int64_t CounterBytes(const FlashGrid& grid) const;

  std::optional<CudnnPlan<attention::Call>> library_;
  std::optional<PaddedCudnn> padded_;
  FlashConfig config_;
  FlashTuning tuning_;
  FlashGrid planned_;
};

}  // namespace graft::cuda
