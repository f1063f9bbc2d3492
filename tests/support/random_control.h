#pragma once

#include "graft/tests/support/testing.h"

namespace graft::test {

// Nested measures, conditionals and loops on an f32[rows,8], with attention
// among them. Its decisions rest on the integer input, so no rounding sways
// them.
Graph RandomControlGraph(Random& random);

}  // namespace graft::test
