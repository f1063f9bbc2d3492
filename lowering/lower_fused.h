#pragma once

#include "graft/lowering/emitter.h"

namespace graft {

// Emits the current node, a fused op, in the form that its kernel takes, and
// gives its results.
std::vector<View> LowerFused(Emitter& e);

}  // namespace graft
