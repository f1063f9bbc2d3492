#pragma once

#include <span>

#include "graft/backends/tensor_ref.h"
#include "graft/ir/sample.h"

namespace graft::cpu {

// The sample op, on its operands and the value of its offset.
void SampleRows(const Sample& op, std::span<const TensorRef> inputs,
                int64_t offset, const TensorRef& output);

}  // namespace graft::cpu
