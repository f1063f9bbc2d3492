#include "graft/backends/calls/index_error.h"

#include "graft/backends/calls/varlen_call.h"
#include "graft/ir/support/status.h"

namespace graft {

absl::Status IndexError(const Instruction& instruction,
                        const attention::Fault& fault) {
  const auto* fused = std::get_if<FusedRegion>(&instruction.op);
  // What leads to packed attention has no indices.
  if (fused != nullptr &&
      std::holds_alternative<VarlenAttention>(fused->attention))
    fused = nullptr;
  if (fused == nullptr && !std::holds_alternative<Gather>(instruction.op) &&
      !std::holds_alternative<Scatter>(instruction.op))
    return In(instruction.label, attention::Explain(fault));
  return InvalidArgument(
      "{}: index {} is outside an axis of {} entries",
      fused ? fused->region.nodes[fault.what].ToString() : instruction.label,
      fault.index, fault.extent);
}

}  // namespace graft
