#include "graft/runtime/ranks/socket.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <memory>
#include <span>

#include "graft/ir/ops.h"
#include "graft/ir/support/status.h"

namespace graft::ranks {
namespace {

absl::Status LastError() {
  return errno == EAGAIN
             ? absl::DeadlineExceededError("timed out")
             : absl::UnavailableError(std::generic_category().message(errno));
}

template <class T>
void SetOption(int fd, int level, int name, const T& value) {
  setsockopt(fd, level, name, &value, sizeof(value));
}

using Addresses = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;

absl::StatusOr<Addresses> Resolve(const std::string& host, int port) {
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(host.c_str(), std::to_string(port).c_str(),
                                    &hints, &found))
    return InvalidArgument("{}", gai_strerror(error));
  return Addresses(found, freeaddrinfo);
}

absl::Status SendAll(int fd, std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t count = send(fd, bytes.data(), bytes.size(), MSG_NOSIGNAL);
    if (count < 0 && errno != EINTR) return LastError();
    bytes = bytes.subspan(std::max<ssize_t>(count, 0));
  }
  return absl::OkStatus();
}

absl::Status ReceiveAll(int fd, std::span<std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t count = recv(fd, bytes.data(), bytes.size(), 0);
    if (count == 0) return Unavailable("closed");
    if (count < 0 && errno != EINTR) return LastError();
    bytes = bytes.subspan(std::max<ssize_t>(count, 0));
  }
  return absl::OkStatus();
}

}  // namespace

Socket::~Socket() {
  if (is_open()) close(fd_);
}

absl::StatusOr<std::pair<Socket, Socket>> Socket::Pair() {
  std::array<int, 2> ends = {};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0)
    return LastError();
  return std::pair(Socket(ends[0]), Socket(ends[1]));
}

absl::StatusOr<Socket> Socket::Listen(const std::string& host, int port) {
  GRAFT_ASSIGN_OR_RETURN(const Addresses all, Resolve(host, port));
  absl::Status status;
  for (const addrinfo* at = all.get(); at != nullptr; at = at->ai_next) {
    Socket own(socket(at->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
    if (own.is_open()) {
      SetOption(own.fd_, SOL_SOCKET, SO_REUSEADDR, 1);
      if (bind(own.fd_, at->ai_addr, at->ai_addrlen) == 0 &&
          listen(own.fd_, kMaxRanks) == 0)
        return own;
    }
    status = LastError();
    if (errno == EADDRINUSE) break;
  }
  return status;
}

absl::StatusOr<Socket> Socket::Connect(const std::string& host, int port) {
  GRAFT_ASSIGN_OR_RETURN(const Addresses all, Resolve(host, port));
  absl::Status status;
  for (const addrinfo* at = all.get(); at != nullptr; at = at->ai_next) {
    Socket own(socket(at->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
    if (own.is_open()) {
      own.SetPatience(Seconds(2));
      SetOption(own.fd_, IPPROTO_TCP, TCP_NODELAY, 1);
      if (connect(own.fd_, at->ai_addr, at->ai_addrlen) == 0) return own;
    }
    status = LastError();
  }
  return status;
}

absl::StatusOr<Socket> Socket::Accept() const {
  Socket other(accept4(fd_, nullptr, nullptr, SOCK_CLOEXEC));
  if (!other.is_open()) return LastError();
  SetOption(other.fd_, IPPROTO_TCP, TCP_NODELAY, 1);
  return other;
}

void Socket::SetPatience(Seconds patience) const {
  const auto micro = static_cast<int64_t>(patience.count() * 1e6);
  const timeval time{micro / 1'000'000, micro % 1'000'000};
  for (const int name : {SO_SNDTIMEO, SO_RCVTIMEO})
    SetOption(fd_, SOL_SOCKET, name, time);
}

bool Socket::AwaitInput(Seconds longest) const {
  pollfd wanted{fd_, POLLIN, 0};
  return poll(&wanted, 1, static_cast<int>(longest.count() * 1e3)) > 0;
}

// The kind, the number of fields and their lengths, then the fields.
absl::Status Socket::Send(const Frame& frame) const {
  std::vector<uint64_t> head = {static_cast<uint64_t>(frame.kind),
                                frame.fields.size()};
  for (const std::string& field : frame.fields) head.push_back(field.size());
  std::string bytes(reinterpret_cast<const char*>(head.data()),
                    head.size() * sizeof(head[0]));
  for (const std::string& field : frame.fields) bytes += field;
  return SendAll(fd_, std::as_bytes(std::span(bytes)));
}

absl::StatusOr<Frame> Socket::Receive(uint64_t longest_field) const {
  absl::Status foreign = InvalidArgument("not a message of Graft's");
  std::array<uint64_t, 2> head = {};
  GRAFT_RETURN_IF_ERROR(
      ReceiveAll(fd_, std::as_writable_bytes(std::span(head))));
  if (head[0] > static_cast<uint64_t>(Frame::Kind::kBroken) ||
      head[1] > kMaxRanks)
    return foreign;
  std::vector<uint64_t> lengths(head[1]);
  GRAFT_RETURN_IF_ERROR(
      ReceiveAll(fd_, std::as_writable_bytes(std::span(lengths))));
  Frame frame{static_cast<Frame::Kind>(head[0])};
  for (const uint64_t length : lengths) {
    if (length > longest_field) return foreign;
    std::string& field = frame.fields.emplace_back(length, '\0');
    GRAFT_RETURN_IF_ERROR(
        ReceiveAll(fd_, std::as_writable_bytes(std::span(field))));
  }
  return frame;
}

void Socket::EndOutput() const { shutdown(fd_, SHUT_WR); }
void Socket::EndBoth() const { shutdown(fd_, SHUT_RDWR); }

}  // namespace graft::ranks
