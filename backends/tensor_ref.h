// Memory and queues, on the host or a device.
#pragma once

#include <memory>
#include <optional>

#include "graft/ir/tensor_ref.h"

namespace graft {

// Device memory; the pointer is an address on the device.
using Buffer = std::shared_ptr<void>;

// A CUstream or cudaStream_t; empty for the device's own queue.
using Stream = std::optional<void*>;

}  // namespace graft
