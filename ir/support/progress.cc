#include "graft/ir/support/progress.h"

#include <utility>

#include "graft/ir/support/interrupt.h"

namespace graft {
namespace {

ProgressListener*& CurrentListener() {
  thread_local ProgressListener* listener = nullptr;
  return listener;
}

}  // namespace

ProgressListener::ProgressListener(Report report)
    : report_(std::move(report)),
      outer_(std::exchange(CurrentListener(), this)) {}

ProgressListener::~ProgressListener() { CurrentListener() = outer_; }

Progress::Progress(std::string_view task, int64_t total)
    : listener_(total > 0 ? CurrentListener() : nullptr),
      task_(task),
      total_(total) {
  Advance(0);
}

Progress::~Progress() {
  if (listener_ == nullptr) return;
  const std::scoped_lock lock(listener_->mutex_);
  listener_->report_(task_, 1);
}

void Progress::Advance(int64_t units) {
  CheckInterrupt();
  if (listener_ == nullptr) return;
  const std::scoped_lock lock(listener_->mutex_);
  done_ += units;
  if (done_ < total_) {
    listener_->report_(
        task_, static_cast<double>(done_) / static_cast<double>(total_));
  }
}

}  // namespace graft
