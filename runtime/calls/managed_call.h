// Direct calls for the interfaces whose callers bring neither a device nor a
// workspace. All of these are thread-safe.
#pragma once

#include "graft/runtime/dense_attention.h"

namespace graft {

// It lives as long as the process, and serves only direct calls.
absl::StatusOr<Device*> SharedDevice(Backend backend, int ordinal);

// Takes its workspace, and gives it back, in the order of `stream`. A null
// stream is CUDA's default one. The CPU ignores the stream. The workspace does
// not outlive the call, so a deferred error is never read.
template <class Arguments>
absl::Status ManagedCall(Device& device, const Arguments& arguments,
                         void* stream,
                         IndexErrors index_errors = IndexErrors::kReturned);

}  // namespace graft
