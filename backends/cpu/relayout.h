#pragma once

#include <vector>

#include "graft/lowering/program.h"

namespace graft::cpu {

// The program's instructions with less to move, and the same arithmetic on each
// element. They keep to the program's memory plan.
//   - A copy or an elementwise result is stored once along the axes on which it
//     repeats, and in the order in which its input lies.
//   - A copy of memory that outlives it is not made at all.
// So heads that share keys read them from the cache, and not from a repeated
// copy. Instructions get more axes where that is needed to read such a result.
std::vector<Instruction> Relayout(const Program& program);

}  // namespace graft::cpu
