#include "graft/runtime/devices.h"

#include <charconv>

#include "graft/backends/catalog.h"
#include "graft/backends/cpu/cpu_device.h"
#include "graft/backends/cuda/cuda_device.h"
#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"

namespace graft {
namespace {

absl::Status CheckBytes(int64_t bytes) {
  return bytes >= 0 ? absl::OkStatus()
                    : InvalidArgument("{} bytes is a negative size", bytes);
}

// A read waits for the work before it.
absl::Status AwaitQueue(Device& device) {
  return device.Read(nullptr, nullptr, 0);
}

}  // namespace

absl::StatusOr<std::shared_ptr<Device>> OpenDevice(std::string_view name) {
  if (name == "cpu") return cpu::OpenDevice();
  if (name == "auto" || name == "cuda") {
    const Topology gpus = cuda::UsableGpus();
    if (gpus.empty() && name == "auto") return cpu::OpenDevice();
    return In("device cuda",
              cuda::OpenDevice(gpus.empty() ? 0 : gpus[0].ordinal));
  }
  constexpr std::string_view kPrefix = "cuda:";
  int ordinal = 0;
  if (name.starts_with(kPrefix)) {
    const auto [end, error] =
        std::from_chars(name.begin() + kPrefix.size(), name.end(), ordinal);
    if (error == std::errc() && end == name.end())
      return In(fmt::format("device {}", name), cuda::OpenDevice(ordinal));
  }
  return InvalidArgument("device {} is not auto, cpu, cuda or cuda:N",
                         Quote(name));
}

const DeviceInfo& Describe(const Device& device) { return device.info(); }

absl::StatusOr<Buffer> Allocate(Device& device, int64_t bytes) {
  GRAFT_RETURN_IF_ERROR(CheckBytes(bytes));
  GRAFT_ASSIGN_OR_RETURN(Buffer buffer, device.Allocate(bytes));
  GRAFT_RETURN_IF_ERROR(AwaitQueue(device));
  return buffer;
}

absl::Status CopyToDevice(Device& device, void* to, const void* from,
                          int64_t bytes) {
  GRAFT_RETURN_IF_ERROR(CheckBytes(bytes));
  GRAFT_RETURN_IF_ERROR(device.Write(to, from, bytes));
  return AwaitQueue(device);
}

absl::Status CopyToHost(Device& device, void* to, const void* from,
                        int64_t bytes) {
  GRAFT_RETURN_IF_ERROR(CheckBytes(bytes));
  return device.Read(to, from, bytes);
}

FlashArmCapability ProductionCapability() {
  FlashArmCapability capability{BuiltinKernels(), cuda::UsableGpus()};
  capability.topology.push_back(CpuInfo());
  return capability;
}

}  // namespace graft
