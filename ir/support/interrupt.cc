#include "graft/ir/support/interrupt.h"

#include <utility>

namespace graft {
namespace {

Interrupt*& ThreadInterrupt() {
  thread_local Interrupt* interrupt = nullptr;
  return interrupt;
}

}  // namespace

Interrupt::Interrupt(std::function<bool()> wanted)
    : wanted_(std::move(wanted)) {}

bool Interrupt::Poll() {
  using Clock = std::chrono::steady_clock;
  if (raised_ || std::this_thread::get_id() != owner_) return raised_;
  if (due_ && Clock::now() < *due_) return false;
  if (due_ && wanted_()) raised_ = true;
  due_ = Clock::now() + kInterval;
  return raised_;
}

InterruptScope::InterruptScope(Interrupt* interrupt)
    : outer_(std::exchange(ThreadInterrupt(), interrupt)) {}

InterruptScope::~InterruptScope() { ThreadInterrupt() = outer_; }

Interrupt* InterruptScope::Current() { return ThreadInterrupt(); }

void CheckInterrupt() {
  Interrupt* interrupt = ThreadInterrupt();
  // What cleans up after a failure must run to its end.
  if (interrupt != nullptr && interrupt->Poll() &&
      std::uncaught_exceptions() == 0)
    throw Interrupted();
}

absl::Status CatchInterrupt(absl::FunctionRef<absl::Status()> work) {
  try {
    CheckInterrupt();
    return work();
  } catch (const Interrupted& interrupted) {
    return absl::CancelledError(interrupted.what());
  }
}

}  // namespace graft
