// Turns each step of a program into launches.
#pragma once

#include "graft/backends/cuda/plan/launcher.h"

namespace graft::cuda {

class Cudnn;

// Without `cudnn` it needs no GPU. `step` and `program` must outlive the
// result. A Refusal if the kernel that the step names refuses it.
absl::StatusOr<Launcher> MakeLauncher(const Step& step, const Program& program,
                                      const DeviceInfo& gpu,
                                      Cudnn* cudnn = nullptr);

}  // namespace graft::cuda
