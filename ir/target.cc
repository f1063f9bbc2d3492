#include "graft/ir/target.h"

#include "graft/ir/support/status.h"

namespace graft {

std::string DeviceInfo::ToString() const {
  if (backend == Backend::kCpu) return "cpu";
  return fmt::format("cuda:{} (sm_{})", ordinal, sm);
}

}  // namespace graft
