// What only a device can say of the gate's choices.
#pragma once

#include "graft/backends/device.h"
#include "graft/lowering/program.h"
#include "graft/passes/decision.h"

namespace graft {

// A kernel that runs in place of one that refused an instruction.
struct Replacement {
  std::string label;  // The instruction's.
  std::string refused;
  std::string kernel;
  std::string cause;
};

// Asks the device about each instruction whose kernel is a library's. One that
// is refused gets the next kernel of the gate's list, and a warning in the log.
absl::StatusOr<std::vector<Replacement>> SettleKernels(Program& program,
                                                       const Device& device);

// Makes the remarks on those sites name, for one phase, the kernels that run.
void AmendRemarks(std::span<const Replacement> replacements,
                  std::string_view phase, std::vector<Remark>& remarks);

}  // namespace graft
