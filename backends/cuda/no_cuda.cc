// Stands in for the backend in a build without CUDA.
#include "graft/backends/cuda/caller.h"
#include "graft/backends/cuda/cuda_device.h"

namespace graft::cuda {
namespace {

absl::Status NotBuilt() {
  return absl::UnavailableError("this build of Graft has no CUDA backend");
}

}  // namespace

Topology UsableGpus() { return {}; }
std::vector<absl::Status> UnusableGpus() { return {}; }

std::vector<Finding> Survey() { return {{"CUDA backend", NotBuilt()}}; }

absl::StatusOr<std::unique_ptr<Device>> OpenDevice(int, int) {
  return NotBuilt();
}

absl::StatusOr<std::unique_ptr<Collectives>> OpenNccl(Device&, int,
                                                      Communicator&) {
  return NotBuilt();
}

std::string IdentityOf(const DeviceInfo&) { return ""; }

absl::Status CheckNccl(bool) { return NotBuilt(); }

absl::StatusOr<int> CurrentGpu() { return NotBuilt(); }

absl::StatusOr<Buffer> AllocateOnStream(int, int64_t, void*) {
  return NotBuilt();
}

absl::Status RoundToHalf(int, const float*, const TensorRef&, void*) {
  return NotBuilt();
}

}  // namespace graft::cuda
