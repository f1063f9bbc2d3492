#pragma once

#include <memory>
#include <vector>

#include "graft/backends/device.h"

namespace graft::cpu {

// As Device::Compile.
std::unique_ptr<Executable> MakeExecutable(const Program& program,
                                           const std::vector<void*>& buffers,
                                           Communicator* peers = nullptr);

}  // namespace graft::cpu
