#include "graft/backends/cuda/caller.h"

#include "graft/backends/cuda/codegen/codegen.h"
#include "graft/backends/cuda/context/gpu.h"
#include "graft/backends/cuda/driver/driver.h"

namespace graft::cuda {
namespace {

// A pool keeps this much between calls, and returns the rest to the driver at
// the next synchronisation.
constexpr cuuint64_t kKeptPoolBytes = cuuint64_t{256} << 20;
constexpr int kRoundingThreads = 256;

// The process's default pool belongs to the caller, so Graft has its own.
absl::StatusOr<CUmemoryPool> PoolOf(int ordinal) {
  struct Pools {
    std::mutex mutex;
    std::map<int, CUmemoryPool> by_gpu;
  };
  static auto* const kPools = new Pools;
  const std::scoped_lock lock(kPools->mutex);
  CUmemoryPool& pool = kPools->by_gpu[ordinal];
  if (pool != nullptr) return pool;
  CUmemPoolProps properties = {.allocType = CU_MEM_ALLOCATION_TYPE_PINNED};
  properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  properties.location.id = ordinal;
  CUmemoryPool made = nullptr;
  GRAFT_RETURN_IF_ERROR(GRAFT_CU(cuMemPoolCreate, &made, &properties));
  pool = made;
  cuuint64_t kept = kKeptPoolBytes;
  GRAFT_RETURN_IF_ERROR(GRAFT_CU(cuMemPoolSetAttribute, pool,
                                 CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &kept));
  return pool;
}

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

absl::StatusOr<Buffer> AllocateOnStream(int ordinal, int64_t bytes,
                                        void* stream) {
  GRAFT_ASSIGN_OR_RETURN(const Gpu* const gpu, Gpu::Open(ordinal));
  const Gpu::Scope scope(*gpu);
  const RelaxedCapture relaxed;
  GRAFT_ASSIGN_OR_RETURN(CUmemoryPool pool, PoolOf(ordinal));
  CUdeviceptr address = 0;
  const CUresult result =
      Driver().cuMemAllocFromPoolAsync(&address, std::max<int64_t>(bytes, 1),
                                       pool, static_cast<CUstream>(stream));
  if (result == CUDA_ERROR_OUT_OF_MEMORY) {
    return ResourceExhausted("cannot allocate a workspace of {} bytes on {}",
                             bytes, gpu->info().ToString());
  }
  GRAFT_RETURN_IF_ERROR(Check(result, "cuMemAllocFromPoolAsync"));
  return Buffer(reinterpret_cast<void*>(address), [gpu, stream](void* data) {
    const Gpu::Scope inner(*gpu);
    const RelaxedCapture again;
    Driver().cuMemFreeAsync(ToDevicePointer(data),
                            static_cast<CUstream>(stream));
  });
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
