#include "graft/backends/cuda/driver/driver.h"

namespace graft::cuda {
namespace {

const char* ErrorName(const DriverApi& api, CUresult result) {
  const char* name = nullptr;
  api.cuGetErrorName(result, &name);
  return name == nullptr ? "an unknown error" : name;
}

absl::StatusOr<DriverApi> Load() {
  GRAFT_ASSIGN_OR_RETURN(
      DynamicLibrary library,
      In("no NVIDIA driver", DynamicLibrary::Open({"libcuda.so.1"})));
  DriverApi api;
  GRAFT_DRIVER_FUNCTIONS(GRAFT_BIND_FUNCTION)
  GRAFT_RETURN_IF_ERROR(library.status());
  if (const CUresult result = api.cuInit(0); result != CUDA_SUCCESS) {
    return Unavailable("the NVIDIA driver does not start: {}",
                       ErrorName(api, result));
  }
  return api;
}

}  // namespace

const absl::StatusOr<DriverApi>& LoadDriver() {
  static const auto* const kApi = new absl::StatusOr<DriverApi>(Load());
  return *kApi;
}

absl::Status Check(CUresult result, const char* call) {
  if (result == CUDA_SUCCESS) return absl::OkStatus();
  return {result == CUDA_ERROR_OUT_OF_MEMORY
              ? absl::StatusCode::kResourceExhausted
              : absl::StatusCode::kInternal,
          fmt::format("{}: {}", call, ErrorName(Driver(), result))};
}

}  // namespace graft::cuda
