// The control ops in fp64. They add the symbols that they bind to `sizes`.
#pragma once

#include "graft/backends/reference/reference.h"

namespace graft::reference {

absl::StatusOr<std::vector<Array>> EvaluateBinding(
    const Region& region, std::span<const Array> inputs, SymbolValues& sizes);

absl::StatusOr<std::vector<Array>> EvaluateControl(const Node& node,
                                                   std::vector<Array> operands,
                                                   SymbolValues& sizes);

}  // namespace graft::reference
