#pragma once

#include "graft/backends/calls/params.h"
#include "graft/lowering/program.h"

namespace graft {

// The error for an index that an instruction found out of range.
absl::Status IndexError(const Instruction& instruction,
                        const attention::Fault& fault);

}  // namespace graft
