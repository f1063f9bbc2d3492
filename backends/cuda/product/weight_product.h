// The launches of a product with packed weights or chosen experts, for any
// number of rows.
#pragma once

#include "graft/backends/cuda/plan/launcher.h"

namespace graft::cuda {

absl::StatusOr<Launcher> WeightProductLauncher(const Instruction& instruction,
                                               const Program& program,
                                               const DeviceInfo& gpu);

}  // namespace graft::cuda
