#include "graft/runtime/ranks/link.h"

#include "graft/ir/support/interrupt.h"
#include "graft/ir/support/status.h"

namespace graft::ranks {
namespace {

// The hub may wait a timeout for another rank before it can say so.
constexpr double kTimeoutsForHub = 1.5;

}  // namespace

Link::Link(Socket socket, Seconds timeout)
    : socket_(std::move(socket)), timeout_(timeout) {
  socket_.SetPatience(kTimeoutsForHub * timeout);
  listener_ = std::jthread([this] { Listen(); });
}

Link::~Link() { socket_.EndBoth(); }

void Link::Listen() {
  const Seconds patience = kTimeoutsForHub * timeout_;
  const Seconds period = BeatPeriod(timeout_);
  const std::string stalled =
      fmt::format("rank 0 stalled for {:g} seconds", patience.count());
  // In periods, which do not pass while the process is suspended.
  Seconds silence{0};
  Clock::time_point spoke;
  while (true) {
    if (std::unique_lock lock(sending_, std::defer_lock);
        Clock::now() - spoke >= period && lock.try_lock()) {
      spoke = Clock::now();
      socket_
          .Send({Frame::Kind::kBeat,
                 {std::string(1, static_cast<char>(activity_.load())),
                  std::to_string(progress_)}})
          .IgnoreError();
    }
    if (!socket_.AwaitInput(period)) {
      silence += period;
      if (silence > patience) return End(stalled);
      continue;
    }
    absl::StatusOr<Frame> frame = socket_.Receive();
    silence = Seconds(0);
    if (!frame.ok())
      return End(absl::IsDeadlineExceeded(frame.status()) ? stalled
                                                          : "rank 0 has ended");
    if (frame->kind == Frame::Kind::kBroken)
      return End(frame->fields.empty() ? "" : frame->fields[0]);
    if (frame->kind != Frame::Kind::kAnswer) continue;
    const std::scoped_lock lock(mutex_);
    answer_ = std::move(frame->fields);
    heard_.notify_all();
  }
}

void Link::End(const std::string& reason) {
  const std::scoped_lock lock(mutex_);
  if (!status_.ok()) return;
  status_ = absl::UnavailableError(reason);
  socket_.EndBoth();
  if (action_) action_();
  heard_.notify_all();
}

absl::StatusOr<std::vector<std::string>> Link::Exchange(
    std::string_view topic, std::string_view offer, std::string_view failure) {
  GRAFT_RETURN_IF_ERROR(status());
  Advance();
  {
    // If this fails, the listener learns why.
    const std::scoped_lock lock(sending_);
    socket_
        .Send({Frame::Kind::kOffer,
               {std::string(topic), std::string(offer), std::string(failure)}})
        .IgnoreError();
  }
  std::unique_lock lock(mutex_);
  while (!heard_.wait_for(lock, Interrupt::kInterval,
                          [&] { return answer_ || !status_.ok(); })) {
    lock.unlock();
    // The offer cannot be taken back.
    if (!CatchInterrupt([] {
           CheckInterrupt();
           return absl::OkStatus();
         }).ok()) {
      End("the rank was interrupted");
      CheckInterrupt();
    }
    lock.lock();
  }
  if (!answer_) return status_;
  std::vector<std::string> answer = *std::move(answer_);
  answer_.reset();
  return answer;
}

absl::Status Link::status() const {
  const std::scoped_lock lock(mutex_);
  return status_;
}

absl::Status Link::Break(const std::string& reason) {
  {
    const std::scoped_lock lock(sending_);
    socket_.Send({Frame::Kind::kBroken, {reason}}).IgnoreError();
  }
  End(reason);
  return status();
}

void Link::WhenBroken(std::function<void()> action) {
  const std::scoped_lock lock(mutex_);
  action_ = std::move(action);
  if (action_ && !status_.ok()) action_();
}

}  // namespace graft::ranks
