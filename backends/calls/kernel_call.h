// A checked call of any family of kernels.
#pragma once

#include <variant>

#include "graft/backends/calls/backward_call.h"
#include "graft/backends/calls/varlen_call.h"

namespace graft {

struct KernelCall {
  template <class Family>
  const Family& As() const {
    return std::get<Family>(of);
  }

  std::variant<attention::Call, attention::VarlenCall, attention::LinearCall,
               attention::BackwardCall, attention::RecurrentCall>
      of;
  // One whose envelope admits the call. A device runs that one, or refuses.
  std::string kernel;
};

// The call of either family of linear attention.
inline KernelCall CallOf(const LinearAttention& op,
                         std::span<const TensorRef> operands,
                         const TensorRef& output) {
  if (op.is_recurrence())
    return {attention::MakeRecurrentCall(op, operands, output), op.kernel};
  return {attention::MakeLinearCall(op, operands, output), op.kernel};
}

}  // namespace graft
