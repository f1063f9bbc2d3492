#pragma once

#include <functional>
#include <string>

#include "graft/ir/graph.h"

namespace graft {

// Gives a constant's text if it is not to be written out, else "".
using TensorReference = std::function<std::string(const Tensor&)>;

// `{axis=1, wrap=true}`, or "" if there is nothing to say. Equal ops, and no
// others, give equal text.
std::string PrintAttributes(const Op& op, const TensorReference& reference);

}  // namespace graft
