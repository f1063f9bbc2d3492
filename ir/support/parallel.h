#pragma once

#include <algorithm>
#include <atomic>
#include <thread>
#include <vector>

namespace graft {

// Calls `task(i)` for each i below `count`, on up to a thread for each core.
// For long tasks: the threads are made for this call.
template <class Task>
void ParallelFor(size_t count, Task task) {
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    for (size_t i = next++; i < count; i = next++) task(i);
  };
  std::vector<std::jthread> helpers;
  while (helpers.size() + 1 <
         std::min<size_t>(
             count, count > 1 ? std::thread::hardware_concurrency() : 1)) {
    helpers.emplace_back(work);
  }
  work();
}

}  // namespace graft
