#pragma once

#include <memory>

#include "graft/backends/device.h"

namespace graft::cpu {

// Runs each launch on the calling thread, before it returns.
std::unique_ptr<Device> OpenDevice();

}  // namespace graft::cpu
