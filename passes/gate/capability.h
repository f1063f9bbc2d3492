// The parts of CheckCapability.
#pragma once

#include <absl/status/status.h>

#include "graft/ir/target.h"

namespace graft {

absl::Status CheckEnvelope(const KernelEnvelope& kernel);
absl::Status CheckDevice(const DeviceInfo& device);

}  // namespace graft
