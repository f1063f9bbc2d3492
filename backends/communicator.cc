#include "graft/backends/communicator.h"

#include <absl/strings/numbers.h>

#include "graft/backends/device.h"
#include "graft/ir/support/status.h"

namespace graft {

absl::StatusOr<int64_t> FreeBytesOfEachRank(const Device& device) {
  GRAFT_ASSIGN_OR_RETURN(int64_t least, device.FreeBytes());
  Communicator* peers = device.communicator();
  if (peers == nullptr) return least;
  GRAFT_ASSIGN_OR_RETURN(
      const std::vector<std::string> all,
      peers->Exchange("free memory", std::to_string(least / peers->sharers())));
  for (const std::string& offer : all) {
    if (int64_t bytes = 0; absl::SimpleAtoi(offer, &bytes))
      least = std::min(least, bytes);
  }
  return least;
}

}  // namespace graft
