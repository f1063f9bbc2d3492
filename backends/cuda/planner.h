// Plans a call with the kernel that it names.
#pragma once

#include "graft/backends/cuda/backward/backward.h"
#include "graft/backends/cuda/flash/flash.h"
#include "graft/backends/cuda/flash/varlen.h"
#include "graft/backends/cuda/linear/linear.h"
#include "graft/backends/cuda/recurrence/recurrence.h"

namespace graft::cuda {

class Cudnn;

struct PlanOptions {
  Cudnn* cudnn = nullptr;  // Without it, its kernels refuse.
  DenseOptions dense;
  LinearTuning linear;
  BackwardTuning backward;
  RecurrenceOptions recurrence;
  Layers layers;  // Of a packed call.
};

// A Refusal if that kernel does not take the call.
absl::StatusOr<Launches> PlanLaunches(const KernelCall& call,
                                      const DeviceInfo& gpu,
                                      const PlanOptions& options = {});

// `queue` takes the launches that bring no stream.
absl::StatusOr<KernelPlan> LoadPlan(Gpu& gpu, Launches launches,
                                    StreamHandle queue);

}  // namespace graft::cuda
