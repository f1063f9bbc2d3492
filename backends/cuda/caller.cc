#include "graft/backends/cuda/caller.h"

#include "graft/backends/cuda/codegen/codegen.h"
#include "graft/backends/cuda/context/gpu.h"
#include "graft/backends/cuda/driver/driver.h"

namespace graft::cuda {
namespace {

constexpr int kRoundingThreads = 256;

struct Rounding {
  const float* from;
  void* to;
  int64_t count;
};

}  // namespace

absl::StatusOr<int> CurrentGpu() {
  GRAFT_RETURN_IF_ERROR(LoadDriver().status());
  CUdevice device = 0;
  const CUresult result = Driver().cuCtxGetDevice(&device);
  if (result == CUDA_ERROR_INVALID_CONTEXT) return 0;
  GRAFT_RETURN_IF_ERROR(Check(result, "cuCtxGetDevice"));
  return device;
}

std::string RoundToHalfSource(DType dtype) {
  return fmt::format(R"(#include "graft/backends/cuda/tile/scalar.cuh"
using namespace graft;
struct Rounding {{ const float* from; {0}* to; long long count; }};
extern "C" __global__ void kernel(Rounding r) {{
  const long long i = 1LL * blockIdx.x * blockDim.x + threadIdx.x;
  if (i < r.count) r.to[i] = Narrow<{0}>(r.from[i]);
}}
)",
                     DeviceType(dtype));
}

absl::Status RoundToHalf(int ordinal, const float* from, const TensorRef& to,
                         void* stream) {
  GRAFT_ASSIGN_OR_RETURN(Gpu* const gpu, Gpu::Open(ordinal));
  GRAFT_ASSIGN_OR_RETURN(
      const Kernel kernel,
      gpu->Load(KernelSource{RoundToHalfSource(to.dtype), kRoundingThreads}));
  return gpu->Launch(kernel, CeilDiv(to.size(), kRoundingThreads),
                     Rounding{from, to.data, to.size()},
                     static_cast<StreamHandle>(stream));
}

}  // namespace graft::cuda
