// Writes the CUDA source of a score program.
#pragma once

#include <string>

#include "graft/backends/calls/call.h"

namespace graft::cuda {

// The definition of Config::RunProgram; empty if the call has no program. It
// serves calls whose side tensors are no larger.
std::string ScoreProgramSource(const attention::Call& call);

}  // namespace graft::cuda
