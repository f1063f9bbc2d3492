// The host's side of a call for the gradients of attention.
#pragma once

#include "graft/backends/calls/call.h"

namespace graft::attention {

struct BackwardCall {
  // Its output and its log-sum-exp, if there is one, are only read.
  Call forward;
  Strided output_gradient;
  Strided query_gradient;
  Strided key_gradient;
  Strided value_gradient;

  int64_t heads() const {
    return int64_t{forward.params.kv_heads} * forward.params.group;
  }
};

}  // namespace graft::attention
