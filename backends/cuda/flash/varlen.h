// Launches packed attention: a prologue that checks the indices and may deal
// out the work, then flash kernels for the short and for the long requests.
#pragma once

#include "graft/backends/cuda/flash/flash_config.h"
#include "graft/backends/cuda/plan/launches.h"

namespace graft::cuda {

// The layers of a model make the same call on the same indices. The first then
// checks and deals for all, and leaves the result in the site's kept memory.
struct Layers {
  int count = 1;
  int own = 0;
};

struct PackedOptions {
  FlashTuning tuning;
  bool serves_smaller = false;  // Most calls will be much smaller.
  Layers layers;
  std::string append_functions;  // As for FlashSource.
};

// It serves every call that differs from this one only in smaller sizes or
// better alignment. `kernel` takes the long requests, or all if none can be
// long. A bad index is left in the workspace for ReadVarlenStatus, and in the
// site's fault if there is one.
Launches PlanPacked(const attention::VarlenCall& packed,
                    std::string_view kernel, const DeviceInfo& gpu,
                    const PackedOptions& options = {});

// Waits for the stream; the verdict of the last call that used the workspace.
absl::Status ReadVarlenStatus(const Gpu& gpu, const void* workspace,
                              StreamHandle stream);

KernelSource RmsNormSource(DType dtype);
// On [tokens, heads, d].
absl::Status LaunchRmsNorm(Gpu& gpu, const TensorRef& input,
                           const TensorRef& gain, double epsilon,
                           const TensorRef& output, StreamHandle stream);

}  // namespace graft::cuda
