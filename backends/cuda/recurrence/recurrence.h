// Chooses, compiles and launches the kernels of linear attention's recurrent
// rules.
#pragma once

#include "graft/backends/cuda/plan/launches.h"

namespace graft::cuda {

struct RecurrenceOptions {
  // Of a fused token: the members that recurrence/fused.cuh wants of its
  // Config.
  std::string functions;
  // Overrides for the tuning sweep; 0 leaves a choice to the model.
  int warps = 0;
  int stages = 0;
  int loaders = 0;  // Warps; -1 for none.
};

// Each serves every call that differs from this one only in smaller sizes or
// better alignment.
absl::StatusOr<Launches> PlanTokens(const attention::RecurrentCall& call,
                                    const DeviceInfo& gpu,
                                    const RecurrenceOptions& options = {});
// A Refusal if rows are not aligned to 16 bytes, or a block does not fit.
absl::StatusOr<Launches> PlanChunks(const attention::RecurrentCall& call,
                                    const DeviceInfo& gpu,
                                    const RecurrenceOptions& options = {});

}  // namespace graft::cuda
