#pragma once

#include "graft/backends/calls/params.h"

namespace graft::cuda {

// Keeps the first fault; the host reads it when it next waits.
inline void Report(attention::Fault* record, const attention::Fault& fault) {
  if (atomicCAS(&record->instruction, 0, fault.instruction) == 0)
    *record = fault;
}

}  // namespace graft::cuda
