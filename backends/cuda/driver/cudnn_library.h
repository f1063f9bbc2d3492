// Finds cuDNN.
#pragma once

#include <absl/status/statusor.h>

#include <string>

namespace graft::cuda {

struct CudnnLibrary {
  void* handle = nullptr;
  std::string version;
};

// Loads it on first use; or why it is missing, switched off, or of no use with
// this driver.
const absl::StatusOr<CudnnLibrary>& LoadCudnn();

absl::StatusOr<std::string> CudnnVersion();

}  // namespace graft::cuda
