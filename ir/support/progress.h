// How long tasks, such as loading a model, tell a user how far they are.
#pragma once

#include <cstdint>
#include <functional>
#include <mutex>
#include <string_view>

namespace graft {

// While one lives, it hears of the tasks that its thread starts. Without one,
// nothing is reported.
class ProgressListener {
 public:
  // `share` is 0 when a task starts, and 1 only when it ends, well or not.
  // Calls come one at a time, from any thread that works on the task.
  using Report = std::function<void(std::string_view task, double share)>;

  explicit ProgressListener(Report report);
  ProgressListener(const ProgressListener&) = delete;
  ProgressListener& operator=(const ProgressListener&) = delete;
  ~ProgressListener();

 private:
  friend class Progress;

  Report report_;
  ProgressListener* outer_;
  std::mutex mutex_;
};

// A task of `total` units of any kind, which lasts as long as this object.
class Progress {
 public:
  // `task`, such as "Converting weights", must outlive it.
  Progress(std::string_view task, int64_t total);
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress();

  // From any thread. The task may be interrupted here.
  void Advance(int64_t units = 1);

 private:
  ProgressListener* listener_;
  std::string_view task_;
  int64_t total_;
  int64_t done_ = 0;
};

}  // namespace graft
