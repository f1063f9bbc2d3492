// Turns each instruction of a program into launches.
#pragma once

#include "graft/backends/cuda/plan/launcher.h"

namespace graft::cuda {

class Cudnn;

// Without `cudnn` it needs no GPU. `instruction` and `program` must outlive the
// result. A Refusal if the kernel that the instruction names refuses it.
absl::StatusOr<Launcher> MakeLauncher(const Instruction& instruction,
                                      const Program& program,
                                      const DeviceInfo& gpu,
                                      Cudnn* cudnn = nullptr);

}  // namespace graft::cuda
