#include "graft/runtime/calls/managed_call.h"

#include <cstdlib>
#include <map>
#include <mutex>

#include "graft/backends/cuda/caller.h"
#include "graft/ir/support/status.h"
#include "graft/lowering/memory_plan.h"
#include "graft/runtime/calls/direct_call.h"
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

absl::Status CallInOwnWorkspace(Device& device,
                                absl::StatusOr<CheckedCall> checked,
                                void* stream, IndexErrors index_errors) {
  GRAFT_ASSIGN_OR_RETURN(const PlannedCall planned,
                         PlanCall(device, std::move(checked)));
  const int64_t bytes = planned.plan.workspace_bytes();
  Buffer workspace;
  if (bytes > 0) {
    GRAFT_ASSIGN_OR_RETURN(
        workspace,
        device.info().backend == Backend::kCuda
            ? cuda::AllocateOnStream(device.info().ordinal, bytes, stream)
            : AllocateOnHost(bytes));
  }
  return LaunchCall(device, planned.plan, planned.call,
                    {stream, workspace.get(), bytes, index_errors});
}

}  // namespace

absl::StatusOr<Device*> SharedDevice(Backend backend, int ordinal) {
  struct Registry {
    std::mutex mutex;
    std::map<std::pair<bool, int>, std::shared_ptr<Device>> devices;
  };
  static auto* const kRegistry = new Registry;
  const bool on_cpu = backend == Backend::kCpu;
  const std::scoped_lock lock(kRegistry->mutex);
  std::shared_ptr<Device>& device = kRegistry->devices[{on_cpu, ordinal}];
  if (device == nullptr) {
    GRAFT_ASSIGN_OR_RETURN(
        device, OpenDevice(on_cpu ? "cpu" : fmt::format("cuda:{}", ordinal)));
  }
  return device.get();
}

template <class Arguments>
absl::Status ManagedCall(Device& device, const Arguments& arguments,
                         void* stream, IndexErrors index_errors) {
  return In(
      CallFamily<Arguments>::kName,
      CallInOwnWorkspace(device, CheckCall(arguments), stream, index_errors));
}

template absl::Status ManagedCall(Device&, const FlashArguments&, void*,
                                  IndexErrors);
template absl::Status ManagedCall(Device&, const VarlenArguments&, void*,
                                  IndexErrors);
template absl::Status ManagedCall(Device&, const LinearArguments&, void*,
                                  IndexErrors);
template absl::Status ManagedCall(Device&, const BackwardArguments&, void*,
                                  IndexErrors);

}  // namespace graft
