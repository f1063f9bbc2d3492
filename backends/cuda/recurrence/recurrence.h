// Chooses, compiles and launches the kernels of linear attention's recurrent
// rules.
#pragma once

#include "graft/backends/cuda/plan/launches.h"

namespace graft::cuda {

struct RecurrenceOptions {
  // Of a fused token: the members that recurrence/fused.cuh wants of its
  // Config.
  std::string functions;
};

// Each serves every call that differs from this one only in smaller sizes or
// better alignment.
absl::StatusOr<Launches> PlanTokens(const attention::RecurrentCall& call,
                                    const DeviceInfo& gpu,
                                    const RecurrenceOptions& options = {});
// A Refusal if rows are not aligned to 16 bytes, or a block does not fit.
absl::StatusOr<Launches> PlanChunks(const attention::RecurrentCall& call,
                                    const DeviceInfo& gpu);

}  // namespace graft::cuda
