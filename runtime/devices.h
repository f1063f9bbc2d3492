// Finds and opens devices.
#pragma once

#include <memory>
#include <string_view>

#include "graft/passes/gate.h"

namespace graft {

// A device with one queue of work. Sessions and decoders may share one, and
// then share their weights too, but only one thread may use it at a time.
class Device;

// "cpu", "cuda", "cuda:N", or "auto": the first usable GPU, else the CPU.
absl::StatusOr<std::shared_ptr<Device>> OpenDevice(
    std::string_view name = "auto");

const DeviceInfo& Describe(const Device& device);

// The built-in kernels, and the CPU and each usable GPU of this machine.
FlashArmCapability ProductionCapability();

}  // namespace graft
