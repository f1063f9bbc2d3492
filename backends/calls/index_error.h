#pragma once

#include "graft/backends/calls/params.h"
#include "graft/lowering/program.h"

namespace graft {

// The error for an index that a step found out of range.
absl::Status IndexError(const Step& step, const attention::Fault& fault);

}  // namespace graft
