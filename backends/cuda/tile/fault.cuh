#pragma once

#include "graft/backends/calls/params.h"

namespace graft::cuda {

// Keeps the first fault; the host reads it when it next waits.
inline void Report(attention::Fault* record, const attention::Fault& fault) {
  if (atomicCAS(&record->step, 0, fault.step) == 0) *record = fault;
}

}  // namespace graft::cuda
