#pragma once

#include <condition_variable>
#include <future>
#include <mutex>
#include <thread>

namespace graft::ranks {

// A thread that does one task at a time.
class Worker {
 public:
  std::future<void> Start(std::packaged_task<void()> task) {
    const std::scoped_lock lock(mutex_);
    task_ = std::move(task);
    given_.notify_one();
    return task_.get_future();
  }

 private:
  void Work(const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    while (given_.wait(lock, stop, [&] { return task_.valid(); }))
      std::exchange(task_, {})();
  }

  std::mutex mutex_;
  std::condition_variable_any given_;
  std::packaged_task<void()> task_;
  std::jthread thread_{[this](const std::stop_token& stop) { Work(stop); }};
};

}  // namespace graft::ranks
