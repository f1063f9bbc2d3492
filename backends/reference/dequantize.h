#pragma once

#include "graft/backends/reference/reference.h"

namespace graft::reference {

// The element at a row-major position of the op's result.
double Dequantized(const Dequantize& op, std::span<const Array> operands,
                   int64_t flat);

}  // namespace graft::reference
