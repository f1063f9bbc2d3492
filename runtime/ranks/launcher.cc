#include "graft/runtime/ranks/launcher.h"

#include <absl/strings/numbers.h>

#include <array>
#include <cstdlib>

#include "graft/ir/ops.h"
#include "graft/ir/support/interrupt.h"
#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"

namespace graft::ranks {
namespace {

constexpr const char* kProtocol = "Graft's ranks 1";
// torchrun's own. Its store has that port, so the hub takes the next.
constexpr int kMasterPort = 29500;
constexpr Range kPorts{1, 65535};
constexpr Seconds kRetryPeriod{0.05};

struct Variables {
  const char* rank;
  const char* ranks;
  const char* local_rank;
  const char* local_ranks;
};

// Those of torchrun, Open MPI and MPICH.
constexpr std::array<Variables, 3> kLaunchers = {{
    {"RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"},
    {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
     "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"},
    {"PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"},
}};

absl::Status ReadNumber(const char* name, const Range& allowed, int& number) {
  const char* text = std::getenv(name);
  if (text == nullptr ||
      (absl::SimpleAtoi(text, &number) && allowed.Contains(number)))
    return absl::OkStatus();
  return InvalidArgument("{} is {}, not a number in {}", name, Quote(text),
                         allowed.ToString());
}

std::string AddressOf(const Launch& launch) {
  return fmt::format("{} port {}", QuoteIfNeeded(launch.host), launch.port);
}

Frame Hello(int rank, int ranks) {
  return {Frame::Kind::kHello,
          {kProtocol, std::to_string(ranks), std::to_string(rank)}};
}

// Whoever is not one of the missing ranks is turned away.
void Admit(Socket guest, std::vector<Socket>& sockets) {
  constexpr uint64_t kLongestField = 64;
  guest.SetPatience(Seconds(1));
  const absl::StatusOr<Frame> hello = guest.Receive(kLongestField);
  if (!hello.ok() || hello->kind != Frame::Kind::kHello) return;
  const int ranks = static_cast<int>(sockets.size());
  for (int rank = 1; rank < ranks; ++rank) {
    if (sockets[rank].is_open() || hello->fields != Hello(rank, ranks).fields)
      continue;
    sockets[rank] = std::move(guest);
    return;
  }
  guest
      .Send({Frame::Kind::kBroken,
             {fmt::format("rank 0 is one of {}, and awaits no such rank",
                          ranks)}})
      .IgnoreError();
}

}  // namespace

absl::StatusOr<std::optional<Launch>> FindLaunch() {
  for (const Variables& names : kLaunchers) {
    if (std::getenv(names.rank) == nullptr) continue;
    Launch launch{.port = kMasterPort};
    GRAFT_RETURN_IF_ERROR(
        ReadNumber(names.ranks, {1, kMaxRanks}, launch.ranks));
    if (launch.ranks == 1) continue;
    const Range ranks{0, launch.ranks - 1};
    GRAFT_RETURN_IF_ERROR(ReadNumber(names.rank, ranks, launch.rank));
    launch.local_rank = launch.rank;
    GRAFT_RETURN_IF_ERROR(
        ReadNumber(names.local_rank, ranks, launch.local_rank));
    GRAFT_RETURN_IF_ERROR(
        ReadNumber(names.local_ranks, {1, launch.ranks}, launch.local_ranks));
    GRAFT_RETURN_IF_ERROR(ReadNumber("MASTER_PORT", kPorts, launch.port));
    ++launch.port;
    GRAFT_RETURN_IF_ERROR(ReadNumber("GRAFT_PORT", kPorts, launch.port));
    const char* host = std::getenv("MASTER_ADDR");
    if (host == nullptr && launch.local_ranks != 0 &&
        launch.local_ranks < launch.ranks)
      return InvalidArgument(
          "ranks on several machines need MASTER_ADDR, the address of rank "
          "0's");
    // Ranks on one machine need not be heard from outside it.
    launch.host = host == nullptr || launch.local_ranks == launch.ranks
                      ? "127.0.0.1"
                      : host;
    return launch;
  }
  return std::nullopt;
}

absl::StatusOr<std::vector<Socket>> AwaitRanks(const Launch& launch,
                                               Seconds timeout) {
  GRAFT_ASSIGN_OR_RETURN(
      const Socket door,
      In(fmt::format("rank 0 cannot listen at {} (GRAFT_PORT sets another)",
                     AddressOf(launch)),
         Socket::Listen(launch.host, launch.port)));
  std::vector<Socket> sockets(launch.ranks);
  for (const auto end = Clock::now() + timeout;; CheckInterrupt()) {
    std::vector<size_t> missing;
    for (size_t rank = 1; rank < sockets.size(); ++rank) {
      if (!sockets[rank].is_open()) missing.push_back(rank);
    }
    if (missing.empty()) return sockets;
    if (Clock::now() > end) {
      absl::Status late =
          Unavailable("{} did not come to {} within {:g} seconds",
                      NameRanks(missing), AddressOf(launch), timeout.count());
      for (const Socket& socket : sockets)
        socket.Send({Frame::Kind::kBroken, {Message(late)}}).IgnoreError();
      return late;
    }
    if (!door.AwaitInput(kRetryPeriod)) continue;
    if (absl::StatusOr<Socket> guest = door.Accept(); guest.ok())
      Admit(*std::move(guest), sockets);
  }
}

absl::StatusOr<Socket> ReachHub(const Launch& launch, Seconds timeout) {
  for (const auto end = Clock::now() + timeout;; CheckInterrupt()) {
    absl::StatusOr<Socket> socket = Socket::Connect(launch.host, launch.port);
    if (socket.ok() && socket->Send(Hello(launch.rank, launch.ranks)).ok())
      return socket;
    if (Clock::now() > end || absl::IsInvalidArgument(socket.status()))
      return Unavailable("rank 0 did not answer at {}: {}", AddressOf(launch),
                         Message(socket.status()));
    std::this_thread::sleep_for(kRetryPeriod);
  }
}

}  // namespace graft::ranks
