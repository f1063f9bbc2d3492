// Turns each step of a program into launches.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "graft/backends/cuda/dense.h"
#include "graft/backends/cuda/libraries/blas.h"

namespace graft::cuda {

// What the launches of one program share.
struct LaunchContext {
  const Gpu* gpu = nullptr;
  StreamHandle stream = nullptr;
  std::span<void* const> buffers;
  attention::Int64* sizes = nullptr;  // The symbols' values, on the device.
  const Blas* blas = nullptr;
  void* workspace = nullptr;  // As large as any launcher asks for.
  FlashScratch scratch;       // Its `step` is that of the current step.
};

struct Launcher {
  // The kernels it needs; `launch` gets them in the same order.
  std::vector<KernelSource> sources;
  std::function<absl::Status(const LaunchContext&, std::span<const Kernel>,
                             const SymbolValues&)>
      launch;
  bool uses_blas = false;
  bool uses_flash_scratch = false;
  int64_t workspace_bytes = 0;
  // It reads the live symbol on the device, so one recording serves any value.
  bool replayable = true;
};

// Without `cudnn` it needs no GPU. `step` and `program` must outlive the
// result.
absl::StatusOr<Launcher> MakeLauncher(const Step& step, const Program& program,
                                      const GpuLimits& limits,
                                      Cudnn* cudnn = nullptr);

// The index of a symbol in LaunchContext::sizes.
int64_t SymbolPosition(const Program& program, const std::string& name);

}  // namespace graft::cuda
