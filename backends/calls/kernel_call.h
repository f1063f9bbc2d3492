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
               attention::BackwardCall>
      of;
  // One whose envelope admits the call. A device runs that one, or refuses.
  std::string kernel;
};

}  // namespace graft
