#include "graft/backends/calls/index_error.h"

#include "graft/backends/calls/varlen_call.h"
#include "graft/ir/support/status.h"

namespace graft {

absl::Status IndexError(const Step& step, const attention::Fault& fault) {
  const auto* fused = std::get_if<FusedRegion>(&step.op);
  if (fused == nullptr && !std::holds_alternative<Gather>(step.op) &&
      !std::holds_alternative<Scatter>(step.op))
    return In(step.label, attention::Explain(fault));
  return InvalidArgument(
      "{}: index {} is outside an axis of {} entries",
      fused ? fused->region.nodes[fault.what].ToString() : step.label,
      fault.index, fault.extent);
}

}  // namespace graft
