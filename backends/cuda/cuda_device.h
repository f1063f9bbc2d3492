// The CUDA backend's entry points. They exist in every build.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "graft/backends/communicator.h"
#include "graft/backends/device.h"

namespace graft::cuda {

class Gpu;

// A library or a GPU, with its version or why it cannot be used.
struct Finding {
  std::string name;
  absl::StatusOr<std::string> version;
};

// The GPUs that kernels can be compiled for and run on.
Topology UsableGpus();
// Why each of the others that the driver sees cannot be used.
std::vector<absl::Status> UnusableGpus();
// The libraries, and each GPU that is not usable.
std::vector<Finding> Survey();

// `as_sm` is as for Gpu::Open.
absl::StatusOr<std::unique_ptr<Device>> OpenDevice(int ordinal, int as_sm = 0);
// NCCL, for a rank that runs on this device. All ranks call it together.
absl::StatusOr<std::unique_ptr<Collectives>> OpenNccl(Device& device, int rank,
                                                      Communicator& peers);
// The same for a GPU in any process, whatever its ordinal there.
std::string IdentityOf(const DeviceInfo& gpu);
// Why ranks cannot run on GPUs, or cannot share one.
absl::Status CheckNccl(bool shares_gpu);
// A device whose queue is `stream`, a CUstream. Only a build with CUDA defines
// it.
std::unique_ptr<Device> DeviceOn(Gpu& gpu, std::shared_ptr<void> stream);

}  // namespace graft::cuda
