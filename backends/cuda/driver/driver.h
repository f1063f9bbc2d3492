// The CUDA driver API.
#pragma once

#include <cuda.h>

#include <vector>

#include "graft/backends/cuda/driver/dynamic_library.h"
#include "graft/ir/support/status.h"

// CUDA 13's header renames this to a function that came with CUDA 12.8.
#undef cuEventElapsedTime
// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" CUresult cuEventElapsedTime(float*, CUevent, CUevent);

namespace graft::cuda {

// The least driver, as 1000 * major + 10 * minor of the CUDA that it runs.
inline constexpr int kLeastDriver = 12000;

// The least driver has all of these, under the names that they expand to.
// clang-format off
#define GRAFT_DRIVER_FUNCTIONS(X) \
  X(cuInit) X(cuDriverGetVersion) X(cuGetErrorName) X(cuDeviceGetCount) \
  X(cuDeviceGet) X(cuDeviceGetName) X(cuDeviceGetAttribute) \
  X(cuDevicePrimaryCtxRetain) X(cuCtxPushCurrent) X(cuCtxPopCurrent) \
  X(cuMemAlloc) X(cuMemFree) X(cuMemGetInfo) X(cuMemcpyHtoDAsync) \
  X(cuMemcpyAsync) X(cuMemsetD32Async) X(cuMemHostAlloc) X(cuMemFreeHost) \
  X(cuMemcpyDtoHAsync) X(cuMemsetD8Async) X(cuStreamCreate) \
  X(cuStreamDestroy) X(cuStreamSynchronize) X(cuStreamBeginCapture) \
  X(cuStreamEndCapture) X(cuStreamIsCapturing) \
  X(cuThreadExchangeStreamCaptureMode) X(cuGraphInstantiateWithFlags) \
  X(cuGraphLaunch) X(cuGraphDestroy) X(cuGraphExecDestroy) \
  X(cuModuleLoadData) X(cuModuleGetFunction) X(cuFuncSetAttribute) \
  X(cuLaunchKernelEx) X(cuOccupancyMaxActiveBlocksPerMultiprocessor) \
  X(cuCtxGetCurrent) X(cuCtxGetDevice) X(cuDeviceTotalMem) \
  X(cuDeviceGetUuid) \
  X(cuMemPoolCreate) X(cuMemPoolSetAttribute) \
  X(cuMemAllocFromPoolAsync) X(cuMemFreeAsync) \
  X(cuEventCreate) X(cuEventDestroy) X(cuEventRecord) X(cuEventSynchronize) \
  X(cuEventElapsedTime) X(cuStreamWaitEvent) X(cuTensorMapEncodeTiled)
// clang-format on

struct DriverApi {
  GRAFT_DRIVER_FUNCTIONS(GRAFT_DECLARE_FUNCTION)
  int version = 0;  // Written as kLeastDriver is.
};

// Loads and initialises the driver on first use.
const absl::StatusOr<DriverApi>& LoadDriver();
// Only after LoadDriver has succeeded.
inline const DriverApi& Driver() { return *LoadDriver(); }

// Why a driver that is installed cannot be used; OK if it can, if there is
// none, or if it has no GPU.
absl::Status DriverFault();

// A version such as kLeastDriver, as "12.0".
std::string CudaVersionText(int version);

// Such as 90, for each GPU in order. Empty without a driver.
std::vector<int> GpuArchitectures();

const char* ErrorName(CUresult result);
absl::Status Check(CUresult result, const char* call);

// While it lives, this thread may load kernels and allocate even if a stream is
// being captured, as a call's first use inside a capture must.
class RelaxedCapture {
 public:
  RelaxedCapture() { Driver().cuThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;
  ~RelaxedCapture() { Driver().cuThreadExchangeStreamCaptureMode(&mode_); }

 private:
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

inline CUdeviceptr ToDevicePointer(const void* pointer) {
  return reinterpret_cast<CUdeviceptr>(pointer);
}

}  // namespace graft::cuda

// Calls a driver function, and gives its result as a Status.
#define GRAFT_CU(function, ...) \
  ::graft::cuda::Check(::graft::cuda::Driver().function(__VA_ARGS__), #function)
