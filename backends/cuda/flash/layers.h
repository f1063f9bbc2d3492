// Finds the packed calls of a program that can share one prologue.
#pragma once

#include "graft/lowering/program.h"

namespace graft::cuda {

// The instructions, with this one, that differ in nothing that indices are
// checked and dealt by, if none of the program writes those indices.
std::vector<const Instruction*> LayersOf(const Instruction& own,
                                         const Program& program);

}  // namespace graft::cuda
