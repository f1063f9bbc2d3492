// Shared by the kernels and by the host code that lays out their workspace.
#pragma once

namespace graft::cuda {

// The memory of a Counter. It may hold anything before a launch.
using CounterWord = unsigned long long;  // NOLINT(google-runtime-int)

}  // namespace graft::cuda
