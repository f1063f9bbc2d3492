#include "graft/backends/cuda/cuda_device.h"
#include "graft/backends/cuda/driver/cudnn_library.h"
#include "graft/backends/cuda/driver/driver.h"
#include "graft/backends/cuda/driver/nccl_library.h"
#include "graft/backends/cuda/libraries/blas.h"

namespace graft::cuda {
namespace {

std::vector<absl::StatusOr<DeviceInfo>> DescribeGpus() {
  const int count = static_cast<int>(GpuArchitectures().size());
  std::vector<absl::StatusOr<DeviceInfo>> gpus;
  gpus.reserve(count);
  for (int ordinal = 0; ordinal < count; ++ordinal)
    gpus.push_back(Gpu::Describe(ordinal));
  return gpus;
}

absl::StatusOr<std::string> DriverVersion() {
  GRAFT_RETURN_IF_ERROR(LoadDriver().status());
  return CudaVersionText(Driver().version);
}

absl::StatusOr<std::string> CompilerVersion() {
  GRAFT_ASSIGN_OR_RETURN(const CompilerInfo compiler, DescribeCompiler());
  return compiler.version;
}

}  // namespace

Topology UsableGpus() {
  Topology gpus;
  for (const absl::StatusOr<DeviceInfo>& gpu : DescribeGpus()) {
    if (gpu.ok()) gpus.push_back(*gpu);
  }
  return gpus;
}

std::vector<absl::Status> UnusableGpus() {
  if (!DriverFault().ok()) return {DriverFault()};
  std::vector<absl::Status> causes;
  for (const absl::StatusOr<DeviceInfo>& gpu : DescribeGpus()) {
    if (!gpu.ok()) causes.push_back(gpu.status());
  }
  return causes;
}

std::vector<Finding> Survey() {
  std::vector<Finding> findings = {{"driver", DriverVersion()},
                                   {"NVRTC", CompilerVersion()},
                                   {"cuBLASLt", BlasVersion()},
                                   {"cuDNN", CudnnVersion()},
                                   {"NCCL", NcclVersion()}};
  for (const absl::StatusOr<DeviceInfo>& gpu : DescribeGpus()) {
    if (!gpu.ok()) findings.push_back({"GPU", gpu.status()});
  }
  return findings;
}

}  // namespace graft::cuda
