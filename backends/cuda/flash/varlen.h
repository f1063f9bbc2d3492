// Launches packed attention: a prologue that checks the indices and may deal
// out the work, then flash kernels for the short and for the long requests.
#pragma once

#include "graft/backends/cuda/flash/flash_config.h"
#include "graft/backends/cuda/plan/launches.h"

namespace graft::cuda {

// It serves every call that differs from this one only in smaller sizes or
// better alignment. `kernel` takes the long requests, or all if none can be
// long. A bad index is left in the workspace for ReadVarlenStatus, and in the
// site's fault if there is one.
Launches PlanPacked(const attention::VarlenCall& packed,
                    std::string_view kernel, const DeviceInfo& gpu,
                    const FlashTuning& tuning = {});

// Waits for the stream; the verdict of the last call that used the workspace.
absl::Status ReadVarlenStatus(const Gpu& gpu, const void* workspace,
                              StreamHandle stream);

KernelSource RmsNormSource(DType dtype);
// On [tokens, heads, d].
absl::Status LaunchRmsNorm(Gpu& gpu, const TensorRef& input,
                           const TensorRef& gain, double epsilon,
                           const TensorRef& output, StreamHandle stream);

}  // namespace graft::cuda
