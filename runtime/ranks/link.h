// A rank's end of its link to the hub.
#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <mutex>

#include "graft/runtime/ranks/hub.h"

namespace graft::ranks {

// A thread of its own listens, and says that the rank lives.
class Link {
 public:
  Link(Socket socket, Seconds timeout);
  ~Link();

  // The offers of all ranks. `failure` is what the rank has met, if anything.
  absl::StatusOr<std::vector<std::string>> Exchange(std::string_view topic,
                                                    std::string_view offer,
                                                    std::string_view failure);
  void Advance() { ++progress_; }
  Activity Become(Activity activity) { return activity_.exchange(activity); }

  // Why the group is broken, if it is.
  absl::Status status() const;
  // Breaks it, unless it already is, and gives the status.
  absl::Status Break(const std::string& reason);
  // `action` is called once the group is broken, on any thread.
  void WhenBroken(std::function<void()> action);

 private:
  void Listen();
  void End(const std::string& reason);

  const Socket socket_;
  const Seconds timeout_;
  std::atomic<int64_t> progress_ = 0;
  std::atomic<Activity> activity_ = Activity::kIdle;
  std::mutex sending_;
  mutable std::mutex mutex_;
  std::condition_variable heard_;
  std::optional<std::vector<std::string>> answer_;
  absl::Status status_;
  std::function<void()> action_;
  std::jthread listener_;
};

}  // namespace graft::ranks
