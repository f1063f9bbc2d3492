#pragma once

#include "graft/backends/cuda/plan/launcher.h"

namespace graft::cuda {

// Decode attention leaves memory idle, and the projection after it can hold
// little of its own weights meanwhile. So it fetches the next projection's
// first ones. Any other instruction fetches nothing.
ReadAhead ReadAheadOf(const Instruction& instruction, const Program& program,
                      const DeviceInfo& gpu);

}  // namespace graft::cuda
