#pragma once

#include <memory>

#include "graft/backends/communicator.h"

namespace graft::ranks {

// For the CPU: each rank is sent all terms, and adds them in the ranks' order.
std::unique_ptr<Collectives> HostCollectives(Communicator& peers);

}  // namespace graft::ranks
