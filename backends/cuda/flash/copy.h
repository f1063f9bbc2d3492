// Copies between strided tensors of rank 4.
#pragma once

#include <string_view>

#include "graft/backends/cuda/context/gpu.h"
#include "graft/backends/cuda/flash/launch.h"

namespace graft::cuda {

// For elements of a type with that name in device code.
KernelSource CopySource(std::string_view type);

CopyLaunch CopyOf(const attention::Strided& from, const attention::Strided& to,
                  const Extents& shape);

absl::Status LaunchCopy(const Gpu& gpu, const Kernel& kernel,
                        const CopyLaunch& launch, StreamHandle stream);

}  // namespace graft::cuda
