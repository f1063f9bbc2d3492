// Lets a host's threads do the work of ParallelFor, so that two pools do not
// compete for the cores.
#pragma once

#include <absl/functional/function_ref.h>

#include <cstddef>

namespace graft {

// While one lives, the loops of its thread go to `run`.
class HostPool {
 public:
  // Calls `work` at least once and at most that many times, on any threads, and
  // returns after the last. `work` does not throw.
  using Run = absl::FunctionRef<void(size_t, absl::FunctionRef<void()> work)>;

  // `run` must outlive it.
  explicit HostPool(Run run);
  HostPool(const HostPool&) = delete;
  HostPool& operator=(const HostPool&) = delete;
  ~HostPool();

  // Null if the thread has none.
  static const HostPool* Current();
  // Loops within `work` stay on their threads.
  void Share(size_t workers, absl::FunctionRef<void()> work) const;

 private:
  Run run_;
  const HostPool* outer_;
};

}  // namespace graft
