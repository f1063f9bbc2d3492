// Flash attention on the CPU.
#pragma once

#include "graft/backends/calls/varlen_call.h"

namespace graft::cpu {

// Fused attention, in memory that is linear in the number of keys. Checks the
// key lengths before it writes anything.
attention::Fault Attend(const attention::Call& call);

// Checks every index, then copies the caches if it must, appends and attends.
attention::Fault AttendPacked(attention::VarlenCall packed);

}  // namespace graft::cpu
