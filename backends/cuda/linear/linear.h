// Chooses, compiles and launches the linear attention kernels.
#pragma once

#include "graft/backends/cuda/plan/launches.h"

namespace graft::cuda {

// Overrides for the tuning sweep; 0 leaves a choice to the model.
struct LinearTuning {
  int channels = 0;
  int stages = 0;
  int resident = 0;
  double opening_share = 0;
};

// It serves every call that differs from this one only in smaller sizes or
// better alignment. A Refusal if a block does not fit the shared memory.
absl::StatusOr<Launches> PlanLinear(const attention::LinearCall& call,
                                    std::string_view kernel,
                                    const DeviceInfo& gpu,
                                    const LinearTuning& tuning = {});

}  // namespace graft::cuda
