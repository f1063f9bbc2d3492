// The host's side of a packed attention call.
#pragma once

#include <span>

#include "graft/backends/calls/call.h"
#include "graft/backends/calls/checks.h"
#include "graft/ir/varlen_attention.h"

namespace graft::attention {

struct VarlenOutputs {
  TensorRef output;
  TensorRef log_sum_exp;
  // With new keys and a past: where the caches end up, which may be the past.
  TensorRef present_key;
  TensorRef present_value;
};

// A cache that must be copied, once the indices have passed, before the append.
struct CacheCopy {
  TensorRef from;
  TensorRef to;
};

struct VarlenCall {
  Call call;
  Limits limits;
  std::vector<CacheCopy> copies;
  // Without a cache the new keys and values still need a place, this large.
  int64_t staging_bytes = 0;

  // Points the call at that place, aligned to 256 bytes.
  void StageAt(void* memory);
};

// Checks every type and size; the indices are checked where they live.
absl::StatusOr<VarlenCall> MakeVarlenCall(const VarlenAttention& op,
                                          std::span<const TensorRef> operands,
                                          const VarlenOutputs& outputs);

// The call of an Instruction, whose requests cover every token and whose past
// is its present.
absl::StatusOr<VarlenCall> MakeInstructionCall(
    const VarlenAttention& op, std::span<const TensorRef> operands,
    const TensorRef& output);

// The error for a broken Rule.
absl::Status Explain(const Fault& fault);

}  // namespace graft::attention
