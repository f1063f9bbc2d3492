// cuDNN's fused attention and its gradients.
#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <string>

#include "graft/backends/calls/backward_call.h"
#include "graft/backends/cuda/context/gpu.h"
#include "graft/backends/cuda/driver/cudnn_library.h"

// NOLINTNEXTLINE(readability-identifier-naming): cuDNN's own handle type.
struct cudnnContext;

namespace graft::cuda {

// Why cuDNN does not take a call, as far as is known without asking it.
absl::Status CheckCudnnSupport(const attention::Call& call);

template <class Call>
struct CudnnPlan {
  int64_t workspace_bytes = 0;
  // For a call that differs from the planned one only in its addresses.
  std::function<absl::Status(const Call&, void* workspace, StreamHandle)>
      launch;
};

// Thread-safe. It must outlive its plans.
class Cudnn {
 public:
  explicit Cudnn(const Gpu& gpu) : gpu_(gpu) {}

  // By the engine that cuDNN's heuristics prefer, or why it does not take the
  // call. Both answers are remembered. A `key_length` is one i32 for each
  // request, followed by as many query lengths from the next multiple of 4 on.
  absl::StatusOr<CudnnPlan<attention::Call>> Plan(const attention::Call& call);
  absl::StatusOr<CudnnPlan<attention::BackwardCall>> Plan(
      const attention::BackwardCall& call);

 private:
  struct Built;
  using Outcome = absl::StatusOr<std::shared_ptr<Built>>;

  template <class Either>
  absl::StatusOr<CudnnPlan<Either>> PlanEither(const Either& call);
  template <class Either>
  Outcome Build(const Either& call);

  const Gpu& gpu_;
  std::mutex mutex_;
  std::shared_ptr<cudnnContext> handle_;
  std::map<std::string, Outcome> plans_;
};

}  // namespace graft::cuda
