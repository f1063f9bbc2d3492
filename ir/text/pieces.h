// Parts of the text form on their own, for callers that build a graph.
#pragma once

#include <string_view>

#include "graft/ir/graph.h"

namespace graft {

// As `softmax` and `{axis=1}`. Without attributes, the op has its defaults.
absl::StatusOr<Op> ParseOp(std::string_view name, std::string_view attributes);

// As `f16[batch,64]`.
absl::StatusOr<Type> ParseType(std::string_view text);

}  // namespace graft
