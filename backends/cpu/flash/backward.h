// The gradients of attention, in memory that is linear in the lengths.
#pragma once

#include "graft/backends/calls/backward_call.h"

namespace graft::cpu {

int64_t BackwardWorkspaceBytes(const attention::BackwardCall& call);

// The bits depend on neither the batch nor the number of threads.
void AttendBackward(const attention::BackwardCall& call, void* workspace);

}  // namespace graft::cpu
