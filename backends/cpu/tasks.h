// When a CPU kernel uses the thread pool.
#pragma once

#include "graft/ir/support/parallel.h"

namespace graft::cpu {

// About 20 microseconds of one core: less is done before a second one wakes.
inline constexpr double kLeastSharedWork = 1e6;

// ParallelFor, unless `work`, the multiply-adds of all tasks, is too little.
inline void RunTasks(size_t count, double work,
                     absl::FunctionRef<void(size_t)> task) {
  if (work >= kLeastSharedWork) return ParallelFor(count, task);
  for (size_t i = 0; i < count; ++i) task(i);
}

}  // namespace graft::cpu
