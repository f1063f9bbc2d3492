// The kernel of a projection: it streams the weights once for up to 8 rows.
#pragma once

#include "graft/backends/cuda/codegen/codegen.h"

namespace graft::cuda {

GeneratedKernel GenerateProjection(const Instruction& instruction,
                                   const Program& program,
                                   const DeviceInfo& gpu);

// What an instruction brings into the L2 cache before it starts: two runs of
// memory.
struct ReadAhead {
  std::array<View, 2> starts;
  int bytes = 0;  // Of each.
};

// Decode attention leaves memory idle, and the projection after it can hold
// little of its own weights meanwhile. So it fetches the next projection's
// first ones. Any other instruction fetches nothing.
ReadAhead ReadAheadOf(const Instruction& instruction, const Program& program,
                      const DeviceInfo& gpu);

// Queues the copy of a row-major matrix to `to`, column after column.
absl::Status LaunchTranspose(Gpu& gpu, const TensorRef& matrix, void* to,
                             StreamHandle stream);

}  // namespace graft::cuda
