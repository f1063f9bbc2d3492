#pragma once

#include "graft/lowering/program.h"

namespace graft {

inline constexpr int64_t kBufferAlignment = 256;

// Gives each scratch buffer a place in one arena. Buffers that are never in use
// at the same instruction may share it.
absl::Status PlanMemory(Program& program);

}  // namespace graft
