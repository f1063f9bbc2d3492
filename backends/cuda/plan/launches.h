// What each family of kernels makes of a call.
#pragma once

#include <functional>

#include "graft/backends/calls/kernel_call.h"
#include "graft/backends/cuda/codegen/instruction_params.h"
#include "graft/backends/cuda/context/gpu.h"

namespace graft::cuda {

// Where the launches of one call go.
struct LaunchSite {
  void* WorkspaceAt(int64_t offset) const {
    return static_cast<std::byte*>(workspace) + offset;
  }
  // For kernels that wait for the one before them by themselves.
  template <class Params>
  absl::Status Launch(size_t kernel, int64_t blocks,
                      const Params& params) const {
    return gpu->Launch(kernels[kernel], blocks, params, stream,
                       Ordering::kOverlapsPrevious);
  }

  const Gpu* gpu = nullptr;
  std::span<const Kernel> kernels;  // In the order of their sources.
  StreamHandle stream = nullptr;
  void* workspace = nullptr;  // Aligned to 256 bytes. It may hold anything.
  // In a program: memory that stays as it is between the calls that share it.
  void* kept = nullptr;
  // In a program: where a bad index is reported, and whose it is, from 1.
  attention::Fault* fault = nullptr;
  int instruction = 1;
  // For the generated functions of a fused instruction.
  const InstructionParams* fused = nullptr;
};

// A KernelPlan before its kernels are loaded. Only cuDNN needs a GPU to make
// one.
struct Launches {
  std::string kernel;
  std::string layout;  // The blocks and their number in brief, for sweeps.
  std::vector<KernelSource> sources;
  int64_t workspace_bytes = 0;
  std::function<absl::Status(const KernelCall&, const LaunchSite&)> queue;
  int64_t kept_bytes = 0;
};

}  // namespace graft::cuda
