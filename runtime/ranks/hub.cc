#include "graft/runtime/ranks/hub.h"

#include <absl/strings/numbers.h>
#include <poll.h>

#include <algorithm>
#include <map>

#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"

namespace graft::ranks {
namespace {

// Ranks that meet the same error come to say so within this time. One that does
// not is waiting for them on its GPU.
constexpr Seconds kGrace{5};
constexpr Seconds kFarewell{2};

class Hub {
 public:
  Hub(std::vector<Socket> sockets, Seconds timeout) : timeout_(timeout) {
    for (Socket& socket : sockets) {
      socket.SetPatience(timeout);
      members_.push_back({std::move(socket)});
    }
  }

  void Run() {
    absl::Status status;
    while (status.ok()) status = Turn();
    for (const Member& member : members_) {
      member.socket.SetPatience(kFarewell);
      member.socket.Send({Frame::Kind::kBroken, {Message(status)}})
          .IgnoreError();
      member.socket.EndOutput();
    }
    // Closing with input unread could lose what was sent.
    const auto end = Clock::now() + kFarewell;
    for (const Member& member : members_) {
      while (Clock::now() < end && member.socket.Receive().ok()) continue;
    }
  }

 private:
  struct Offer {
    std::string topic;
    std::string bytes;
    std::string failure;
    Clock::time_point made = Clock::now();
  };

  struct Member {
    Socket socket;
    Clock::time_point heard = Clock::now();
    Activity activity = Activity::kIdle;
    int64_t progress = 0;
    std::optional<Offer> offer;
  };

  absl::Status Turn() {
    std::vector<pollfd> inputs;
    inputs.reserve(members_.size());
    for (const Member& member : members_)
      inputs.push_back({member.socket.descriptor(), POLLIN, 0});
    poll(inputs.data(), inputs.size(),
         static_cast<int>(BeatPeriod(timeout_).count() * 1e3));
    for (size_t rank = 0; rank < members_.size(); ++rank) {
      if (inputs[rank].revents != 0) GRAFT_RETURN_IF_ERROR(Hear(rank));
    }
    GRAFT_RETURN_IF_ERROR(Answer());
    GRAFT_RETURN_IF_ERROR(Watch());
    if (Clock::now() - spoke_ < BeatPeriod(timeout_)) return absl::OkStatus();
    return SendToAll({Frame::Kind::kBeat});
  }

  absl::Status Lost(size_t rank, const absl::Status& cause) const {
    return absl::IsDeadlineExceeded(cause)
               ? Stalled({rank})
               : Unavailable("rank {} has ended", rank);
  }

  absl::Status Stalled(const std::vector<size_t>& ranks) const {
    return Unavailable("{} stalled for {:g} seconds", NameRanks(ranks),
                       timeout_.count());
  }

  absl::Status Hear(size_t rank) {
    Member& member = members_[rank];
    absl::StatusOr<Frame> frame = member.socket.Receive();
    if (!frame.ok()) return Lost(rank, frame.status());
    member.heard = Clock::now();
    std::vector<std::string>& fields = frame->fields;
    fields.resize(3);
    if (frame->kind == Frame::Kind::kBroken)
      return absl::UnavailableError(fields[0]);
    if (frame->kind == Frame::Kind::kOffer) {
      member.offer = {fields[0], std::move(fields[1]), fields[2]};
      moved_ = member.heard;
    } else if (int64_t progress = 0; absl::SimpleAtoi(fields[1], &progress)) {
      const auto activity = static_cast<Activity>(fields[0][0]);
      if (progress != member.progress || activity != member.activity)
        moved_ = member.heard;
      member.progress = progress;
      member.activity = activity;
    }
    return absl::OkStatus();
  }

  absl::Status SendToAll(const Frame& frame) {
    spoke_ = Clock::now();
    for (size_t rank = 0; rank < members_.size(); ++rank) {
      if (const absl::Status sent = members_[rank].socket.Send(frame);
          !sent.ok())
        return Lost(rank, sent);
    }
    return absl::OkStatus();
  }

  // The first of those that have waited so long to say it.
  absl::Status Failure(Seconds waited) const {
    for (size_t rank = 0; rank < members_.size(); ++rank) {
      const std::optional<Offer>& offer = members_[rank].offer;
      if (offer && !offer->failure.empty() &&
          Clock::now() - offer->made >= waited)
        return Unavailable("rank {} failed: {}", rank, offer->failure);
    }
    return absl::OkStatus();
  }

  absl::Status Answer() {
    std::vector<Offer*> offers;
    for (Member& member : members_) {
      if (!member.offer) return absl::OkStatus();
      offers.push_back(&*member.offer);
    }
    Frame answer{Frame::Kind::kAnswer};
    for (size_t rank = 0; rank < offers.size(); ++rank) {
      if (offers[rank]->topic != offers[0]->topic) {
        GRAFT_RETURN_IF_ERROR(Failure(Seconds(0)));
        return Unavailable("rank {} is at {}, but rank 0 is at {}", rank,
                           offers[rank]->topic, offers[0]->topic);
      }
      answer.fields.push_back(std::move(offers[rank]->bytes));
    }
    for (Member& member : members_) member.offer.reset();
    return SendToAll(answer);
  }

  absl::Status Watch() {
    const Clock::time_point now = Clock::now();
    const auto count = [&](Activity activity) {
      return std::ranges::count(members_, activity, &Member::activity);
    };
    // After Ctrl-Z, the ranks of this process have been kept as long.
    if (now - std::exchange(watched_, now) > timeout_ / 2) {
      moved_ = now;
      for (Member& member : members_) member.heard = now;
    }
    std::vector<size_t> silent;
    for (size_t rank = 0; rank < members_.size(); ++rank) {
      if (now - members_[rank].heard > timeout_) silent.push_back(rank);
    }
    if (!silent.empty()) return Stalled(silent);
    if (count(Activity::kWorking) == 0 || count(Activity::kExcused) > 0)
      moved_ = now;
    if (count(Activity::kIdle) == 0 && now - moved_ > kGrace)
      GRAFT_RETURN_IF_ERROR(Failure(kGrace));
    if (now - moved_ <= timeout_) return absl::OkStatus();
    GRAFT_RETURN_IF_ERROR(Failure(Seconds(0)));
    return Stalled(Hindmost());
  }

  // Of those that are not waiting here. The others may be waiting on a GPU.
  std::vector<size_t> Hindmost() const {
    std::map<int64_t, std::vector<size_t>> by_progress;
    for (size_t rank = 0; rank < members_.size(); ++rank) {
      if (!members_[rank].offer)
        by_progress[members_[rank].progress].push_back(rank);
    }
    return by_progress.begin()->second;
  }

  const Seconds timeout_;
  std::vector<Member> members_;
  Clock::time_point spoke_ = Clock::now();
  Clock::time_point watched_ = Clock::now();
  Clock::time_point moved_ = Clock::now();  // When some rank last got on.
};

}  // namespace

Seconds BeatPeriod(Seconds timeout) {
  return std::min(timeout / 8, Seconds(0.25));
}

std::jthread StartHub(std::vector<Socket> ranks, Seconds timeout) {
  return std::jthread(
      [hub = std::make_unique<Hub>(std::move(ranks), timeout)]() mutable {
        std::exchange(hub, nullptr)->Run();
      });
}

std::string NameRanks(const std::vector<size_t>& ranks) {
  return fmt::format("rank{} {}", ranks.size() == 1 ? "" : "s",
                     Join(ranks, ", "));
}

}  // namespace graft::ranks
