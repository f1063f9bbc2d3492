// How a long call ends early, as on Ctrl-C.
#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/status.h>

#include <atomic>
#include <chrono>
#include <exception>
#include <functional>
#include <optional>
#include <thread>

namespace graft {

// Unwinds a call as std::bad_alloc would. It is thrown only within an
// InterruptScope, whose owner catches it, so it crosses no API.
class Interrupted : public std::exception {
 public:
  const char* what() const noexcept override { return "interrupted"; }
};

// Whether one call, and every thread that works on it, is to stop.
class Interrupt {
 public:
  static constexpr std::chrono::milliseconds kInterval{50};

  // `wanted` is called on this thread alone, at most once in an interval, and
  // never again once it has said yes. A shorter call never pays for it.
  explicit Interrupt(std::function<bool()> wanted);

  // From any thread.
  bool Poll();

 private:
  std::function<bool()> wanted_;
  std::thread::id owner_ = std::this_thread::get_id();
  std::optional<std::chrono::steady_clock::time_point> due_;
  std::atomic<bool> raised_ = false;
};

// While one lives, its thread answers to `interrupt`; to none if that is null.
class InterruptScope {
 public:
  explicit InterruptScope(Interrupt* interrupt);
  InterruptScope(const InterruptScope&) = delete;
  InterruptScope& operator=(const InterruptScope&) = delete;
  ~InterruptScope();

  static Interrupt* Current();

 private:
  Interrupt* outer_;
};

// Throws Interrupted if the thread's call is to stop. ParallelFor, Progress and
// Builder do this, so only other long loops need to. Call it with no lock held:
// it may run the user's code.
void CheckInterrupt();

// What `work` returns, or a Cancelled status if it is interrupted.
absl::Status CatchInterrupt(absl::FunctionRef<absl::Status()> work);

}  // namespace graft
