// A kernel call that a device has made ready: planned once, launched often.
#pragma once

#include <absl/status/status.h>

#include <functional>
#include <string>

#include "graft/backends/tensor_ref.h"

namespace graft {

struct KernelCall;  // backends/calls/kernel_call.h

struct Bindings {
  // It differs from the planned call only in its addresses, which are aligned
  // at least as well.
  const KernelCall* call = nullptr;
  // Aligned to 256 bytes. It may hold anything, and serves one launch at a
  // time.
  void* workspace = nullptr;
};

// Its device must outlive it. Threads may share it.
class KernelPlan {
 public:
  using Queue = std::function<absl::Status(const Bindings&, Stream)>;

  KernelPlan(std::string kernel, int64_t workspace_bytes, Queue queue)
      : kernel_(std::move(kernel)),
        workspace_bytes_(workspace_bytes),
        queue_(std::move(queue)) {}

  // The one that runs.
  const std::string& kernel() const { return kernel_; }
  int64_t workspace_bytes() const { return workspace_bytes_; }

  // Only queues work: it compiles nothing, and takes no device memory.
  absl::Status Launch(const Bindings& bindings, Stream stream) const {
    return queue_(bindings, stream);
  }

 private:
  std::string kernel_;
  int64_t workspace_bytes_;
  Queue queue_;
};

// How a kernel turns down a call for a cause that its envelope cannot state,
// such as strides. The next candidate may still take it.
inline absl::Status Refusal(const std::string& cause) {
  return absl::FailedPreconditionError(cause);
}
inline bool IsRefusal(const absl::Status& status) {
  return absl::IsFailedPrecondition(status);
}

}  // namespace graft
