// cuDNN's front end, made to need no libcudart.
//
// As it comes, it takes a few functions from that library, and throws unless
// the loader finds exactly one version of it. With CUDA 12's it would misread
// the device's properties, whose layout CUDA 13 changed. So those functions are
// set aside here, and written again on the driver.
#pragma once

#include <cudnn.h>

#include <string>
#include <unordered_map>

#include "graft/backends/cuda/driver/driver.h"

// NOLINTBEGIN(readability-identifier-naming): the front end's own names.
#define cuda_get_device cudart_get_device
#define cuda_get_device_properties cudart_get_device_properties
#define cuda_get_error_string cudart_get_error_string
#define cuda_mem_cpy_async cudart_mem_cpy_async
#define cuda_mem_set_async cudart_mem_set_async
#include <cudnn_frontend_shim.h>
#undef cuda_get_device
#undef cuda_get_device_properties
#undef cuda_get_error_string
#undef cuda_mem_cpy_async
#undef cuda_mem_set_async

// The runtime and the driver give their errors the same numbers.
namespace cudnn_frontend::detail {

inline cudaError_t cuda_get_device(int* device) {
  return static_cast<cudaError_t>(graft::cuda::Driver().cuCtxGetDevice(device));
}

// The front end reads only the architecture.
inline cudaError_t cuda_get_device_properties(cudaDeviceProp* properties,
                                              int device) {
  const int sm = graft::cuda::GpuArchitectures().at(device);
  *properties = {};
  properties->major = sm / 10;
  properties->minor = sm % 10;
  return cudaSuccess;
}

inline const char* cuda_get_error_string(cudaError_t error) {
  return graft::cuda::ErrorName(static_cast<CUresult>(error));
}

inline cudaError_t cuda_mem_cpy_async(void* to, const void* from, size_t bytes,
                                      cudaMemcpyKind kind,
                                      cudaStream_t stream) {
  if (kind != cudaMemcpyHostToDevice) return cudaErrorNotSupported;
  return static_cast<cudaError_t>(graft::cuda::Driver().cuMemcpyHtoDAsync(
      graft::cuda::ToDevicePointer(to), from, bytes, stream));
}

inline cudaError_t cuda_mem_set_async(void* to, int byte, size_t bytes,
                                      cudaStream_t stream) {
  return static_cast<cudaError_t>(graft::cuda::Driver().cuMemsetD8Async(
      graft::cuda::ToDevicePointer(to), byte, bytes, stream));
}

}  // namespace cudnn_frontend::detail
// NOLINTEND(readability-identifier-naming)

#include <cudnn_frontend.h>
