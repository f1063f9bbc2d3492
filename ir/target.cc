#include "graft/ir/target.h"

#include <algorithm>

#include "graft/ir/support/status.h"

namespace graft {

int DeviceInfo::BlocksSharing(int bytes) const {
  // The system keeps some of each block's share.
  constexpr int kReservedBytes = 1024;
  return std::max(shared_per_multiprocessor / (bytes + kReservedBytes), 1);
}

std::string DeviceInfo::ToString() const {
  if (backend == Backend::kCpu) return "cpu";
  return fmt::format("cuda:{} (sm_{})", ordinal, sm);
}

}  // namespace graft
