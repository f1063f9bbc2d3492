// The process's one pool of threads.
#pragma once

#include <absl/functional/function_ref.h>

#include <cstddef>

namespace graft {

// The threads that share a loop, the caller's among them: GRAFT_THREADS if that
// is a positive number, else one for each core that the process may use,
// within the quota of its container.
int ThreadCount();

// Calls `task(i)` for each i below `count`, starting them in that order, and
// returns when all have finished. The caller takes part, so loops may nest and
// several threads may each run one. If a task throws, those that have not
// started are dropped and the exception reaches the caller. Tasks answer to the
// caller's interrupt, which is checked before each.
void ParallelFor(size_t count, absl::FunctionRef<void(size_t)> task);

}  // namespace graft
