// The CUDA driver API.
#pragma once

#include <cuda.h>

#include "graft/backends/cuda/driver/dynamic_library.h"
#include "graft/ir/support/status.h"

namespace graft::cuda {

// clang-format off
#define GRAFT_DRIVER_FUNCTIONS(X) \
  X(cuInit) X(cuDriverGetVersion) X(cuGetErrorName) X(cuDeviceGetCount) \
  X(cuDeviceGet) X(cuDeviceGetName) X(cuDeviceGetAttribute) \
  X(cuDevicePrimaryCtxRetain) X(cuCtxPushCurrent) X(cuCtxPopCurrent) \
  X(cuMemAlloc) X(cuMemFree) X(cuMemGetInfo) X(cuMemcpyHtoDAsync) \
  X(cuMemcpyDtoHAsync) X(cuMemsetD8Async) X(cuStreamCreate) \
  X(cuStreamDestroy) X(cuStreamSynchronize) X(cuStreamBeginCapture) \
  X(cuStreamEndCapture) X(cuStreamIsCapturing) \
  X(cuThreadExchangeStreamCaptureMode) X(cuGraphInstantiateWithFlags) \
  X(cuGraphLaunch) X(cuGraphDestroy) X(cuGraphExecDestroy) \
  X(cuModuleLoadData) X(cuModuleGetFunction) X(cuFuncSetAttribute) \
  X(cuLaunchKernelEx) X(cuOccupancyMaxActiveBlocksPerMultiprocessor) \
  X(cuCtxGetDevice) X(cuMemPoolCreate) X(cuMemPoolSetAttribute) \
  X(cuMemAllocFromPoolAsync) X(cuMemFreeAsync) \
  X(cuEventCreate) X(cuEventDestroy) X(cuEventRecord) X(cuEventSynchronize) \
  X(cuEventElapsedTime) X(cuTensorMapEncodeTiled)
// clang-format on

struct DriverApi {
  GRAFT_DRIVER_FUNCTIONS(GRAFT_DECLARE_FUNCTION)
};

// Loads and initialises the driver on first use.
const absl::StatusOr<DriverApi>& LoadDriver();
// Only after LoadDriver has succeeded.
inline const DriverApi& Driver() { return *LoadDriver(); }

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
