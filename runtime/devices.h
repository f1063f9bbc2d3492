// Finds and opens devices.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "graft/backends/tensor_ref.h"
#include "graft/passes/gate.h"

namespace graft {

// A device with one queue of work. Sessions and decoders may share one, and
// then share their weights too, but only one thread may use it at a time.
class Device;
// What an object on such a device holds for each of its ranks.
template <class State>
class Ranked;

// "cpu", "cuda", "cuda:N", or "auto": the first usable GPU, else the CPU.
absl::StatusOr<std::shared_ptr<Device>> OpenDevice(
    std::string_view name = "auto");

struct RankOptions {
  // How long a rank may keep the others waiting. 0 is GRAFT_RANK_TIMEOUT, or
  // else 300.
  double timeout_seconds = 0;
  // Whether ranks that would hold copies of a decoder's cache divide its keys.
  // Without a value, they do if the cache does not fit otherwise.
  std::optional<bool> split_keys;
};

// A device of several ranks, from a list such as "0,1,2,3", "cpu,cpu" or
// "4xcpu". Sessions, decoders and engines on it shard their models. Under
// torchrun or mpirun each process is one rank: it takes the entry at its local
// rank, or the only one, and must make the same calls as the others.
absl::StatusOr<std::shared_ptr<Device>> OpenDevices(
    std::string_view list, const RankOptions& options = {});

// The entries of such a list, as OpenDevice names them.
absl::StatusOr<std::vector<std::string>> DeviceNames(std::string_view list);

struct RankPlace {
  int rank = 0;  // The first that this process runs.
  int ranks = 1;
  int processes = 1;
};

RankPlace PlaceOf(const Device& device);

// Gives each process what that of rank 0 passes. The others wait for it as long
// as it lives.
absl::StatusOr<std::string> ShareFromFirstRank(Device& device,
                                               std::string_view bytes);

const DeviceInfo& Describe(const Device& device);

// For programs that have no device memory of their own. These go through the
// device's own queue, and are done when they return. New memory holds zeros.
absl::StatusOr<Buffer> Allocate(Device& device, int64_t bytes);
absl::Status CopyToDevice(Device& device, void* to, const void* from,
                          int64_t bytes);
absl::Status CopyToHost(Device& device, void* to, const void* from,
                        int64_t bytes);

// The built-in kernels, and the CPU and each usable GPU of this machine.
FlashArmCapability ProductionCapability();

}  // namespace graft
