// Finds and opens devices.
#pragma once

#include <memory>
#include <string_view>

#include "graft/backends/tensor_ref.h"
#include "graft/passes/gate.h"

namespace graft {

// A device with one queue of work. Sessions and decoders may share one, and
// then share their weights too, but only one thread may use it at a time.
class Device;

// "cpu", "cuda", "cuda:N", or "auto": the first usable GPU, else the CPU.
absl::StatusOr<std::shared_ptr<Device>> OpenDevice(
    std::string_view name = "auto");

const DeviceInfo& Describe(const Device& device);

// For programs that have no device memory of their own. These go through the
// device's own queue, and are done when they return. New memory holds zeros.
absl::StatusOr<Buffer> Allocate(Device& device, int64_t bytes);
absl::Status CopyToDevice(Device& device, void* to, const void* from,
                          int64_t bytes);
absl::Status CopyToHost(Device& device, void* to, const void* from,
                        int64_t bytes);

// The built-in kernels, and the CPU and each usable GPU of this machine.
FlashArmCapability ProductionCapability();

}  // namespace graft
