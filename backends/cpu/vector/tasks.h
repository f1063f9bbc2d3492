// When a CPU kernel uses the thread pool.
#pragma once

#include <algorithm>
#include <cstdint>

#include "graft/ir/support/arithmetic.h"
#include "graft/ir/support/parallel.h"

namespace graft::cpu {

// About 5 microseconds of one core: less is done before a second one joins in.
inline constexpr double kLeastSharedWork = 2.5e5;

// ParallelFor, unless `work`, the multiply-adds of all tasks, is too little.
inline void RunTasks(size_t count, double work,
                     absl::FunctionRef<void(size_t)> task) {
  if (work >= kLeastSharedWork) return ParallelFor(count, task);
  for (size_t i = 0; i < count; ++i) task(i);
}

// Cuts `count` items of `work` each into a range for each thread that is worth
// calling on, and calls `task(begin, end)`. Ranges start at multiples of
// `unit`.
template <class Task>
void RunRanges(int64_t count, double work, int64_t unit, const Task& task) {
  const double worth = static_cast<double>(count) * work / kLeastSharedWork;
  if (worth < 2) return task(0, count);
  const int64_t units = CeilDiv(count, unit);
  const int64_t parts = std::min(
      units, static_cast<int64_t>(std::min<double>(worth, ThreadCount())));
  ParallelFor(parts, [&](size_t i) {
    const auto part = static_cast<int64_t>(i);
    task(units * part / parts * unit,
         std::min(count, units * (part + 1) / parts * unit));
  });
}

}  // namespace graft::cpu
