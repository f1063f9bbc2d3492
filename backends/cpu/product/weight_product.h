#pragma once

#include <span>

#include "graft/backends/calls/params.h"
#include "graft/backends/tensor_ref.h"
#include "graft/lowering/program.h"

namespace graft::cpu {

// The product of `fused`, on ProductViews. With a bad index it writes nothing.
attention::Fault MultiplyWeights(const FusedRegion& fused,
                                 std::span<const TensorRef> inputs,
                                 const TensorRef& output,
                                 const RunTraits& traits);

}  // namespace graft::cpu
