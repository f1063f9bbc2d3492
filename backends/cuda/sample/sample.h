#pragma once

#include "graft/backends/cuda/plan/launcher.h"

namespace graft::cuda {

// For a step of the sample op.
Launcher SampleLauncher(const Step& step, const Program& program);

}  // namespace graft::cuda
