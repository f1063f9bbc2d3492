// cuDNN's fused attention.
#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <string>

#include "graft/backends/attention/call.h"
#include "graft/backends/cuda/gpu.h"

// NOLINTNEXTLINE(readability-identifier-naming): cuDNN's own handle type.
struct cudnnContext;

namespace graft::cuda {

// The version of the library, or why it is missing or switched off.
absl::StatusOr<std::string> CudnnVersion();

struct CudnnPlan {
  int64_t workspace_bytes = 0;
  // For a call that differs from the planned one only in its addresses.
  std::function<absl::Status(const attention::Call&, void* workspace,
                             StreamHandle)>
      launch;
};

// Thread-safe. It must outlive its plans.
class Cudnn {
 public:
  explicit Cudnn(const Gpu& gpu) : gpu_(gpu) {}

  // By the engine that cuDNN's heuristics prefer, or why it does not take the
  // call. Both answers are remembered.
  absl::StatusOr<CudnnPlan> Plan(const attention::Call& call);

 private:
  absl::StatusOr<CudnnPlan> Build(const attention::Call& call);

  const Gpu& gpu_;
  std::mutex mutex_;
  std::shared_ptr<cudnnContext> handle_;
  std::map<std::string, absl::StatusOr<CudnnPlan>> plans_;
};

}  // namespace graft::cuda
