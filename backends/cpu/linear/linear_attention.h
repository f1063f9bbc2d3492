// Linear attention on the CPU.
#pragma once

#include "graft/backends/calls/call.h"

namespace graft::cpu {

void AttendLinearly(const attention::LinearCall& call);
void AttendLinearly(const attention::RecurrentCall& call);

}  // namespace graft::cpu
