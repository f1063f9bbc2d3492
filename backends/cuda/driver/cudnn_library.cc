#include "graft/backends/cuda/driver/cudnn_library.h"

#include <cstdlib>

#include "graft/backends/cuda/driver/driver.h"

namespace graft::cuda {
namespace {

absl::StatusOr<CudnnLibrary> OpenCudnn() {
  if (!GRAFT_BUILT_WITH_CUDNN)
    return Unavailable(
        "this build found no headers of cuDNN and its front end");
  if (const char* setting = std::getenv("GRAFT_CUDNN");
      setting != nullptr && std::string_view(setting) == "0")
    return Unavailable("switched off by GRAFT_CUDNN=0");
  GRAFT_ASSIGN_OR_RETURN(DynamicLibrary library,
                         DynamicLibrary::Open({"libcudnn.so.9"}));
  size_t (*own_version)() = nullptr;
  size_t (*cuda_version)() = nullptr;
  library.Bind(own_version, "cudnnGetVersion");
  library.Bind(cuda_version, "cudnnGetCudartVersion");
  GRAFT_RETURN_IF_ERROR(library.status());
  const size_t version = own_version();
  const std::string text =
      fmt::format("{}.{}", version / 10000, version / 100 % 100);
  // Its builds for CUDA 12 and 13 have the same file name.
  const auto major = static_cast<int>(cuda_version() / 1000);
  if (LoadDriver().ok() && major > Driver().version / 1000) {
    return Unavailable("cuDNN {} is built for CUDA {}, and the driver runs {}",
                       text, major, CudaVersionText(Driver().version));
  }
  return CudnnLibrary{library.handle(), text};
}

}  // namespace

const absl::StatusOr<CudnnLibrary>& LoadCudnn() {
  static const auto* const kLibrary =
      new absl::StatusOr<CudnnLibrary>(OpenCudnn());
  return *kLibrary;
}

absl::StatusOr<std::string> CudnnVersion() {
  GRAFT_RETURN_IF_ERROR(LoadCudnn().status());
  return LoadCudnn()->version;
}

}  // namespace graft::cuda
