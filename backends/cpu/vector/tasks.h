// When a CPU kernel uses the thread pool.
#pragma once

#include <algorithm>
#include <cstdint>

#include "graft/ir/support/arithmetic.h"
#include "graft/ir/support/parallel.h"

namespace graft::cpu {

// About 5 microseconds of one core: less is done before a second one joins in.
inline constexpr double kLeastSharedWork = 2.5e5;

// With this many tasks for each thread, one that is slowed delays the rest
// little.
inline constexpr int64_t kTasksEach = 4;

// ParallelFor, unless `work`, the multiply-adds of all tasks, is too little.
inline void RunTasks(size_t count, double work,
                     absl::FunctionRef<void(size_t)> task) {
  if (work >= kLeastSharedWork) return ParallelFor(count, task);
  for (size_t i = 0; i < count; ++i) task(i);
}

// Cuts `count` items of `work` each into ranges for the threads that are worth
// calling on, and calls `task(begin, end)`. Ranges start at multiples of
// `unit`.
template <class Task>
void RunRanges(int64_t count, double work, int64_t unit, const Task& task) {
  const double worth = static_cast<double>(count) * work / kLeastSharedWork;
  if (worth < 2) return task(0, count);
  const int64_t units = CeilDiv(count, unit);
  const int64_t threads = ThreadCount();
  const bool long_enough =
      worth >= static_cast<double>(8 * kTasksEach * threads);
  const int64_t parts =
      std::min({units, static_cast<int64_t>(worth),
                long_enough ? kTasksEach * threads : threads});
  ParallelFor(parts, [&](size_t i) {
    const auto part = static_cast<int64_t>(i);
    task(units * part / parts * unit,
         std::min(count, units * (part + 1) / parts * unit));
  });
}

}  // namespace graft::cpu
