// Matrix products. Outputs are never empty.
#pragma once

#include "graft/backends/tensor_ref.h"

namespace graft::cpu {

void Multiply(const TensorRef& left, const TensorRef& right,
              const TensorRef& output);

// Slower for many rows, but the bits of each do not depend on the others.
void MultiplyInvariantly(const TensorRef& left, const TensorRef& right,
                         const TensorRef& output);

// What Multiply does for f64 and integers, at a depth of at least one.
void MultiplyWide(const TensorRef& left, const TensorRef& right,
                  const TensorRef& output);

}  // namespace graft::cpu
