// Launches the gradients of attention, by Graft's own kernels.
#pragma once

#include "graft/backends/cuda/backward/backward_config.h"
#include "graft/backends/cuda/plan/launches.h"

namespace graft::cuda {

// Overrides for the tuning sweep, by Pass.
using BackwardTuning = std::array<std::optional<BackwardBlock>, 2>;

// The sources are the same for all lengths above 0. A Refusal from Hopper's
// kernel if TMA cannot read an input.
absl::StatusOr<Launches> PlanBackward(const attention::BackwardCall& call,
                                      std::string_view kernel,
                                      const DeviceInfo& gpu,
                                      const BackwardTuning& tuning = {});

}  // namespace graft::cuda
