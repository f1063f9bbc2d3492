#include "graft/runtime/devices.h"

#include <absl/cleanup/cleanup.h>
#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>

#include <charconv>
#include <cstdlib>

#include "graft/backends/catalog.h"
#include "graft/backends/cpu/cpu_device.h"
#include "graft/backends/cuda/cuda_device.h"
#include "graft/ir/ops.h"
#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"
#include "graft/runtime/ranks/group.h"

namespace graft {
namespace {

absl::Status CheckBytes(int64_t bytes) {
  return bytes >= 0 ? absl::OkStatus()
                    : InvalidArgument("{} bytes is a negative size", bytes);
}

// A read waits for the work before it.
absl::Status AwaitQueue(Device& device) {
  return device.Read(nullptr, nullptr, 0);
}

absl::StatusOr<ranks::Seconds> TimeoutOf(const RankOptions& options) {
  constexpr double kUsual = 300;
  constexpr double kShortest = 0.1;
  constexpr double kLongest = 1e6;
  double seconds = options.timeout_seconds;
  if (seconds == 0) {
    const char* text = std::getenv("GRAFT_RANK_TIMEOUT");
    if (!absl::SimpleAtod(text != nullptr ? text : "", &seconds))
      seconds = text != nullptr ? 0 : kUsual;
  }
  if (seconds >= kShortest && seconds <= kLongest)
    return ranks::Seconds(seconds);
  return InvalidArgument(
      "the ranks' timeout (GRAFT_RANK_TIMEOUT) must be from {} to {:.0f} "
      "seconds",
      kShortest, kLongest);
}

}  // namespace

absl::StatusOr<std::vector<std::string>> DeviceNames(std::string_view list) {
  std::vector<std::string> names;
  for (const auto entry : absl::StrSplit(std::string(list), ',')) {
    std::string name(absl::StripAsciiWhitespace(entry));
    int64_t count = 1;
    if (const size_t times = name.find('x');
        times != std::string::npos &&
        absl::SimpleAtoi(name.substr(0, times), &count))
      name.erase(0, times + 1);
    if (name.empty() ||
        !Range{1, kMaxRanks - std::ssize(names)}.Contains(count))
      return InvalidArgument(
          "{} is not a list of 1 to {} devices, such as 0,1 or cpu,cpu",
          Quote(list), kMaxRanks);
    names.insert(names.end(), count,
                 absl::ascii_isdigit(name[0]) ? "cuda:" + name : name);
  }
  return names;
}

absl::StatusOr<std::shared_ptr<Device>> OpenDevices(
    std::string_view list, const RankOptions& options) {
  GRAFT_ASSIGN_OR_RETURN(std::vector<std::string> names, DeviceNames(list));
  GRAFT_ASSIGN_OR_RETURN(const ranks::Seconds timeout, TimeoutOf(options));
  GRAFT_ASSIGN_OR_RETURN(const std::optional<ranks::Launch> launch,
                         ranks::FindLaunch());
  if (launch && names.size() > 1) {
    const int here =
        launch->local_ranks > 0 ? launch->local_ranks : launch->ranks;
    if (std::ssize(names) != here)
      return InvalidArgument(
          "{} devices are named, but {} ranks were started on this machine",
          names.size(), here);
    names = {names.at(launch->local_rank % here)};
  }
  std::vector<std::shared_ptr<Device>> devices;
  for (const std::string& name : names) {
    GRAFT_ASSIGN_OR_RETURN(devices.emplace_back(), OpenDevice(name));
  }
  if (!launch && devices.size() == 1) return devices[0];
  return ranks::Group::Open(std::move(devices), launch, timeout,
                            options.split_keys);
}

RankPlace PlaceOf(const Device& device) {
  const ranks::Group* group = ranks::Group::Of(device);
  if (group == nullptr) return {};
  return {group->numbers()[0], group->ranks(),
          group->spans_processes() ? group->ranks() : 1};
}

absl::StatusOr<std::string> ShareFromFirstRank(Device& device,
                                               std::string_view bytes) {
  const RankPlace place = PlaceOf(device);
  ranks::Group* group = ranks::Group::Of(device);
  if (group == nullptr) return std::string(bytes);
  ranks::Link& link = group->rank(0).link();
  if (place.processes == 1) {
    GRAFT_RETURN_IF_ERROR(link.status());
    return std::string(bytes);
  }
  // Only the first has a right to expect the others.
  if (place.rank == 0) link.Become(ranks::Activity::kWorking);
  const absl::Cleanup rest = [&] { link.Become(ranks::Activity::kIdle); };
  GRAFT_ASSIGN_OR_RETURN(
      std::vector<std::string> all,
      link.Exchange("sharing", place.rank == 0 ? bytes : "", ""));
  return std::move(all[0]);
}

absl::StatusOr<std::shared_ptr<Device>> OpenDevice(std::string_view name) {
  if (name == "cpu") return cpu::OpenDevice();
  if (name == "auto" || name == "cuda") {
    const Topology gpus = cuda::UsableGpus();
    if (gpus.empty() && name == "auto") return cpu::OpenDevice();
    return In("device cuda",
              cuda::OpenDevice(gpus.empty() ? 0 : gpus[0].ordinal));
  }
  constexpr std::string_view kPrefix = "cuda:";
  int ordinal = 0;
  if (name.starts_with(kPrefix)) {
    const auto [end, error] =
        std::from_chars(name.begin() + kPrefix.size(), name.end(), ordinal);
    if (error == std::errc() && end == name.end())
      return In(fmt::format("device {}", name), cuda::OpenDevice(ordinal));
  }
  return InvalidArgument("device {} is not auto, cpu, cuda or cuda:N",
                         Quote(name));
}

const DeviceInfo& Describe(const Device& device) { return device.info(); }

absl::StatusOr<Buffer> Allocate(Device& device, int64_t bytes) {
  GRAFT_RETURN_IF_ERROR(CheckBytes(bytes));
  GRAFT_ASSIGN_OR_RETURN(Buffer buffer, device.Allocate(bytes));
  GRAFT_RETURN_IF_ERROR(AwaitQueue(device));
  return buffer;
}

absl::Status CopyToDevice(Device& device, void* to, const void* from,
                          int64_t bytes) {
  GRAFT_RETURN_IF_ERROR(CheckBytes(bytes));
  GRAFT_RETURN_IF_ERROR(device.Write(to, from, bytes));
  return AwaitQueue(device);
}

absl::Status CopyToHost(Device& device, void* to, const void* from,
                        int64_t bytes) {
  GRAFT_RETURN_IF_ERROR(CheckBytes(bytes));
  return device.Read(to, from, bytes);
}

FlashArmCapability ProductionCapability() {
  FlashArmCapability capability{BuiltinKernels(), cuda::UsableGpus()};
  capability.topology.push_back(CpuInfo());
  return capability;
}

}  // namespace graft
