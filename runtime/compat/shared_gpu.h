// The one device behind the functions of namespace ml.
#pragma once

#include <functional>

#include "graft/runtime/attention.h"
#include "graft/runtime/compat/gpu_cuda.h"

namespace graft::compat {

class SharedGpu {
 public:
  explicit SharedGpu(std::shared_ptr<Device> device)
      : device_(std::move(device)) {}

  Device& device() const { return *device_; }
  // With a workspace of at least `bytes`.
  absl::StatusOr<CallContext> Context(int64_t bytes);

 private:
  std::shared_ptr<Device> device_;
  // Outgrown ones stay, since captured graphs still use them.
  std::vector<Buffer> workspaces_;
  int64_t workspace_bytes_ = 0;
};

// 1 if `status` is OK. Otherwise 0, and it becomes the thread's last error.
int Report(const absl::Status& status);
// The same for `use` of the GPU, which no other thread has meanwhile.
int WithGpu(const std::function<absl::Status(SharedGpu&)>& use);

DType ToDType(ml::CudaDType dtype);

}  // namespace graft::compat
