#pragma once

#include "graft/backends/cuda/plan/launcher.h"

namespace graft::cuda {

// For an instruction of the sample op.
Launcher SampleLauncher(const Instruction& instruction, const Program& program);

}  // namespace graft::cuda
