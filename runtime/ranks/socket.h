// Messages between ranks, within a process or over TCP.
#pragma once

#include <absl/status/statusor.h>

#include <chrono>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace graft::ranks {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

struct Frame {
  enum class Kind : uint8_t {
    kHello,   // The protocol, the number of ranks, and the rank.
    kBeat,    // From a rank: its activity and its progress.
    kOffer,   // The topic, the offer, and the error that the rank has met.
    kAnswer,  // The offers of all ranks.
    kBroken,  // Why.
  };

  Kind kind = Kind::kBeat;
  std::vector<std::string> fields;
};

// A send or a receive fails if it moves nothing within its patience.
class Socket {
 public:
  Socket() = default;
  Socket(Socket&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Socket& operator=(Socket&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Socket();

  static absl::StatusOr<std::pair<Socket, Socket>> Pair();
  static absl::StatusOr<Socket> Listen(const std::string& host, int port);
  static absl::StatusOr<Socket> Connect(const std::string& host, int port);
  absl::StatusOr<Socket> Accept() const;

  bool is_open() const { return fd_ >= 0; }
  int descriptor() const { return fd_; }
  void SetPatience(Seconds patience) const;
  bool AwaitInput(Seconds longest) const;

  absl::Status Send(const Frame& frame) const;
  // DEADLINE_EXCEEDED, or another error if the other end has gone.
  absl::StatusOr<Frame> Receive(uint64_t longest_field = uint64_t{1}
                                                         << 36) const;
  // From any thread. The other end reads what was sent, and then the end.
  void EndOutput() const;
  void EndBoth() const;

 private:
  explicit Socket(int fd) : fd_(fd) {}

  int fd_ = -1;
};

}  // namespace graft::ranks
