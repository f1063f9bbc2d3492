#include "graft/runtime/ranks/group.h"

#include <absl/cleanup/cleanup.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "graft/backends/cuda/cuda_device.h"
#include "graft/ir/support/interrupt.h"
#include "graft/ir/support/status.h"
#include "graft/runtime/ranks/host_collectives.h"

namespace graft::ranks {
namespace {

std::string MachineName() {
  std::array<char, 256> name = {};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

// The first rank whose offer is not that of rank 0, or else 0.
size_t FirstOther(std::span<const std::string> offers) {
  const auto other = std::ranges::find_if(
      offers, [&](const std::string& offer) { return offer != offers[0]; });
  return other == offers.end() ? 0 : other - offers.begin();
}

absl::Status CheckArguments(Rank& rank, const Call& call) {
  GRAFT_ASSIGN_OR_RETURN(
      const std::vector<std::string> all,
      rank.Exchange(call.name, call.arguments ? call.arguments() : ""));
  if (FirstOther(all) == 0) return absl::OkStatus();
  return InvalidArgument("ranks 0 and {} were given different arguments for {}",
                         FirstOther(all), call.name);
}

// An offer is a status code, and then the outcome or the message.
absl::Status Conclude(Link& link, const Call& call, const absl::Status& own,
                      const std::string& outcome) {
  GRAFT_ASSIGN_OR_RETURN(const std::vector<std::string> all,
                         link.Exchange(fmt::format("the end of {}", call.name),
                                       static_cast<char>(own.code()) +
                                           (own.ok() ? outcome : Message(own)),
                                       Message(own)));
  const auto failed = [](const std::string& offer) { return offer[0] != 0; };
  const auto first = std::ranges::find_if(all, failed);
  if (first == all.end()) {
    return FirstOther(all) == 0
               ? own
               : link.Break(fmt::format("ranks 0 and {} got different results "
                                        "from {}",
                                        FirstOther(all), call.name));
  }
  if (std::ranges::all_of(all, failed) && FirstOther(all) == 0) return own;
  const absl::Status named(
      static_cast<absl::StatusCode>((*first)[0]),
      fmt::format("rank {} failed: {}", first - all.begin(), first->substr(1)));
  if (call.changes_state && !std::ranges::all_of(all, failed))
    link.Break(Message(named)).IgnoreError();
  return named;
}

// NCCL connects the ranks at the first collective of each size, which must not
// be left to a step that is being recorded.
absl::Status WarmUp(Rank& rank) {
  constexpr int64_t kLargest = 1 << 22;
  Device& device = rank.device();
  Collectives& all = rank.collectives();
  GRAFT_ASSIGN_OR_RETURN(const Buffer memory,
                         device.Allocate(2 * kLargest * SizeOf(DType::kF32)));
  for (int64_t count = 1 << 10; count <= kLargest; count <<= 4) {
    const auto data = TensorRef::Dense(memory.get(), DType::kF32, {count});
    const auto part =
        TensorRef::Dense(data.data, data.dtype, {count / rank.ranks()});
    GRAFT_RETURN_IF_ERROR(rank.QueueTogether(
        1, [&] { return all.AllReduce(data, device.queue()); }));
    GRAFT_RETURN_IF_ERROR(rank.QueueTogether(1, [&] {
      return all.AllGather(part, data.At(kLargest), device.queue());
    }));
  }
  float last = 0;
  return device.Read(&last, memory.get(), sizeof(last));
}

}  // namespace

std::string KindOf(const DeviceInfo& device) {
  return device.backend == Backend::kCpu
             ? "a CPU"
             : fmt::format("a GPU of sm_{} with {} multiprocessors", device.sm,
                           device.multiprocessors);
}

absl::Status CheckAlike(std::span<const std::string> kinds) {
  if (FirstOther(kinds) == 0) return absl::OkStatus();
  return InvalidArgument("ranks need devices of one kind, not {} and {}",
                         kinds[0], kinds[FirstOther(kinds)]);
}

Rank::Rank(Group& group, int number, std::shared_ptr<Device> device,
           Socket socket, Seconds timeout)
    : group_(group),
      number_(number),
      device_(std::move(device)),
      link_(std::move(socket), timeout) {
  device_->set_communicator(this);
}

Rank::~Rank() { device_->set_communicator(nullptr); }

int Rank::ranks() const { return group_.ranks(); }

absl::Status Rank::QueueTogether(int64_t collectives,
                                 absl::FunctionRef<absl::Status()> queue) {
  const int64_t before = queued_;
  const auto meet = [&](int64_t Rank::* count, int64_t least) -> absl::Status {
    const auto all_have = [&] {
      return std::ranges::all_of(group_.members_, [&](const auto& rank) {
        return (*rank).*count >= least;
      });
    };
    std::unique_lock lock(group_.mutex_);
    this->*count = before + collectives;
    group_.counted_.notify_all();
    while (!group_.counted_.wait_for(lock, Interrupt::kInterval, all_have))
      GRAFT_RETURN_IF_ERROR(status());
    return absl::OkStatus();
  };
  // What one rank replays at once, another may launch one by one.
  GRAFT_RETURN_IF_ERROR(meet(&Rank::announced_, before + 1));
  GRAFT_RETURN_IF_ERROR(queue());
  return meet(&Rank::queued_, before + collectives);
}

absl::Status Rank::Connect() {
  const DeviceInfo& info = device_->info();
  const bool on_gpu = info.backend == Backend::kCuda;
  GRAFT_ASSIGN_OR_RETURN(const std::vector<std::string> kinds,
                         Exchange("the kinds of device", KindOf(info)));
  GRAFT_RETURN_IF_ERROR(CheckAlike(kinds));
  const std::string own = on_gpu ? cuda::IdentityOf(info) : MachineName();
  GRAFT_ASSIGN_OR_RETURN(const std::vector<std::string> places,
                         Exchange("the devices", own));
  sharers_ = static_cast<int>(std::ranges::count(places, own));
  if (!on_gpu) {
    collectives_ = HostCollectives(*this);
    return absl::OkStatus();
  }
  GRAFT_RETURN_IF_ERROR(cuda::CheckNccl(
      std::set(places.begin(), places.end()).size() < places.size()));
  GRAFT_RETURN_IF_ERROR(Exchange("loading NCCL", "").status());
  GRAFT_ASSIGN_OR_RETURN(collectives_,
                         cuda::OpenNccl(*device_, number_, *this));
  link_.WhenBroken([this] { collectives_->Abort(); });
  return WarmUp(*this);
}

absl::StatusOr<std::shared_ptr<Device>> Group::Open(
    std::vector<std::shared_ptr<Device>> devices,
    const std::optional<Launch>& launch, Seconds timeout,
    std::optional<bool> split_keys) {
  const std::shared_ptr<Group> group(new Group);
  group->ranks_ = launch ? launch->ranks : static_cast<int>(devices.size());
  group->split_keys_ = split_keys;
  const auto add = [&](int number, size_t local, Socket socket) {
    group->members_.push_back(std::make_unique<Rank>(
        *group, number, std::move(devices[local]), std::move(socket), timeout));
    if (local > 0) group->workers_.push_back(std::make_unique<Worker>());
  };
  if (launch && launch->rank > 0) {
    GRAFT_ASSIGN_OR_RETURN(Socket socket, ReachHub(*launch, timeout));
    add(launch->rank, 0, std::move(socket));
  } else {
    std::vector<Socket> sockets(group->ranks_);
    if (launch) {
      GRAFT_ASSIGN_OR_RETURN(sockets, AwaitRanks(*launch, timeout));
    }
    for (size_t local = 0; local < devices.size(); ++local) {
      GRAFT_ASSIGN_OR_RETURN(auto ends, Socket::Pair());
      sockets[local] = std::move(ends.first);
      add(static_cast<int>(local), local, std::move(ends.second));
    }
    group->hub_ = StartHub(std::move(sockets), timeout);
  }
  GRAFT_RETURN_IF_ERROR(
      group->Run({.name = "connecting", .interruptible = true},
                 [&](size_t local, std::string&) {
                   return group->rank(local).Connect();
                 }));
  return group->device(0);
}

Group* Group::Of(const Device& device) {
  const auto* rank = dynamic_cast<Rank*>(device.communicator());
  return rank != nullptr ? &rank->group() : nullptr;
}

std::vector<int> Group::numbers() const {
  std::vector<int> all(members_.size());
  std::ranges::transform(members_, all.begin(), &Rank::number);
  return all;
}

std::shared_ptr<Device> Group::device(size_t local) {
  return {shared_from_this(), &rank(local).device()};
}

absl::Status Group::RunOn(size_t local, const Call& call, Work work) {
  Link& link = rank(local).link();
  const InterruptScope scope(call.interruptible ? InterruptScope::Current()
                                                : nullptr);
  link.Become(Activity::kWorking);
  const absl::Cleanup rest = [&] { link.Become(Activity::kIdle); };
  GRAFT_RETURN_IF_ERROR(spans_processes() ? CheckArguments(rank(local), call)
                                          : link.status());
  try {
    std::string outcome;
    const absl::Status status = work(local, outcome);
    return Conclude(link, call, status, outcome);
  } catch (const std::exception& error) {
    const absl::Status broken = link.Break(
        fmt::format("rank {} failed: {}", rank(local).number(), error.what()));
    if (local == 0) throw;
    return broken;
  }
}

absl::Status Group::Run(const Call& call, Work work) {
  if (std::exchange(busy_, true))
    return absl::FailedPreconditionError(
        "a callback cannot use the devices of the call that it is in");
  std::vector<std::future<void>> others;
  const absl::Cleanup finish = [&] {
    for (const std::future<void>& other : others) other.wait();
    busy_ = false;
  };
  // All ranks come to the same status.
  for (size_t local = 1; local < members_.size(); ++local) {
    others.push_back(workers_[local - 1]->Start(std::packaged_task<void()>(
        [&, local] { RunOn(local, call, work).IgnoreError(); })));
  }
  return RunOn(0, call, work);
}

absl::StatusOr<int64_t> Group::FreeBytes() {
  std::vector<int64_t> bytes(members_.size());
  GRAFT_RETURN_IF_ERROR(
      Run({.name = "looking at the memory", .interruptible = true},
          [&](size_t local, std::string&) -> absl::Status {
            GRAFT_ASSIGN_OR_RETURN(bytes[local],
                                   FreeBytesOfEachRank(rank(local).device()));
            return absl::OkStatus();
          }));
  return bytes[0];
}

}  // namespace graft::ranks
