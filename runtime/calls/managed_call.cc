#include "graft/runtime/calls/managed_call.h"

#include <absl/functional/function_ref.h>

#include <cstdlib>
#include <map>
#include <mutex>

#include "graft/backends/cuda/caller.h"
#include "graft/ir/support/status.h"
#include "graft/lowering/memory_plan.h"
#include "graft/runtime/devices.h"

namespace graft {
namespace {

// Device::Allocate is for one thread at a time.
absl::StatusOr<Buffer> AllocateOnHost(int64_t bytes) {
  void* data = nullptr;
  if (posix_memalign(&data, kBufferAlignment, bytes) != 0)
    return ResourceExhausted("cannot allocate a workspace of {} bytes", bytes);
  return Buffer(data, std::free);
}

absl::Status WithWorkspace(Device& device, const absl::StatusOr<int64_t>& bytes,
                           void* stream,
                           absl::FunctionRef<absl::Status(CallContext)> call) {
  GRAFT_RETURN_IF_ERROR(bytes.status());
  Buffer workspace;
  if (*bytes > 0) {
    GRAFT_ASSIGN_OR_RETURN(
        workspace,
        device.info().backend == Backend::kCuda
            ? cuda::AllocateOnStream(device.info().ordinal, *bytes, stream)
            : AllocateOnHost(*bytes));
  }
  return call({stream, workspace.get(), *bytes});
}

}  // namespace

absl::StatusOr<Device*> SharedDevice(Backend backend, int ordinal) {
  struct Registry {
    std::mutex mutex;
    std::map<std::string, std::shared_ptr<Device>> devices;
  };
  static auto* const kRegistry = new Registry;
  const std::string name =
      backend == Backend::kCpu ? "cpu" : fmt::format("cuda:{}", ordinal);
  const std::scoped_lock lock(kRegistry->mutex);
  std::shared_ptr<Device>& device = kRegistry->devices[name];
  if (device == nullptr) {
    GRAFT_ASSIGN_OR_RETURN(device, OpenDevice(name));
  }
  return device.get();
}

absl::Status ManagedCall(Device& device, const FlashArguments& arguments,
                         void* stream) {
  return WithWorkspace(
      device, WorkspaceBytes(device, arguments), stream,
      [&](CallContext context) { return Attend(device, arguments, context); });
}

absl::Status ManagedCall(Device& device, const BackwardArguments& arguments,
                         void* stream) {
  return WithWorkspace(device, WorkspaceBytes(device, arguments), stream,
                       [&](CallContext context) {
                         return AttendBackward(device, arguments, context);
                       });
}

absl::Status ManagedCall(Device& device, const LinearArguments& arguments,
                         void* stream) {
  return WithWorkspace(
      device, WorkspaceBytes(device, arguments), stream,
      [&](CallContext context) { return Attend(device, arguments, context); });
}

absl::Status ManagedCall(Device& device, const VarlenArguments& arguments,
                         void* stream, IndexErrors index_errors) {
  return WithWorkspace(device, VarlenWorkspaceBytes(device, arguments), stream,
                       [&](CallContext context) {
                         context.index_errors = index_errors;
                         return GroupQueryAttentionVarlen(device, arguments,
                                                          context);
                       });
}

}  // namespace graft
