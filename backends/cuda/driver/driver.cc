#include "graft/backends/cuda/driver/driver.h"

namespace graft::cuda {
namespace {

const char* ErrorName(const DriverApi& api, CUresult result) {
  const char* name = nullptr;
  api.cuGetErrorName(result, &name);
  return name == nullptr ? "an unknown error" : name;
}

struct LoadedDriver {
  absl::StatusOr<DriverApi> api;
  bool may_have_gpus = true;
};

LoadedDriver Load() {
  absl::StatusOr<DynamicLibrary> opened =
      In("no NVIDIA driver", DynamicLibrary::Open({"libcuda.so.1"}));
  if (!opened.ok()) return {opened.status(), false};
  DynamicLibrary& library = *opened;
  DriverApi api;
  GRAFT_DRIVER_FUNCTIONS(GRAFT_BIND_FUNCTION)
  if (api.cuDriverGetVersion != nullptr &&
      api.cuDriverGetVersion(&api.version) == CUDA_SUCCESS &&
      api.version < kLeastDriver) {
    return {Unavailable(
        "the NVIDIA driver runs CUDA {}; Graft needs {} (release 525) or newer",
        CudaVersionText(api.version), CudaVersionText(kLeastDriver))};
  }
  if (!library.status().ok()) return {library.status()};
  const CUresult result = api.cuInit(0);
  if (result == CUDA_SUCCESS) return {api};
  return {Unavailable("the NVIDIA driver does not start: {}",
                      ErrorName(api, result)),
          result != CUDA_ERROR_NO_DEVICE && result != CUDA_ERROR_STUB_LIBRARY};
}

const LoadedDriver& Loaded() {
  static const auto* const kDriver = new LoadedDriver(Load());
  return *kDriver;
}

}  // namespace

const absl::StatusOr<DriverApi>& LoadDriver() { return Loaded().api; }

absl::Status DriverFault() {
  return Loaded().may_have_gpus ? LoadDriver().status() : absl::OkStatus();
}

std::string CudaVersionText(int version) {
  return fmt::format("{}.{}", version / 1000, version % 1000 / 10);
}

std::vector<int> GpuArchitectures() {
  int count = 0;
  if (LoadDriver().ok()) Driver().cuDeviceGetCount(&count);
  std::vector<int> architectures;
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    CUdevice device = 0;
    int major = 0;
    int minor = 0;
    Driver().cuDeviceGet(&device, ordinal);
    Driver().cuDeviceGetAttribute(
        &major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device);
    Driver().cuDeviceGetAttribute(
        &minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device);
    architectures.push_back(10 * major + minor);
  }
  return architectures;
}

const char* ErrorName(CUresult result) { return ErrorName(Driver(), result); }

absl::Status Check(CUresult result, const char* call) {
  if (result == CUDA_SUCCESS) return absl::OkStatus();
  return {result == CUDA_ERROR_OUT_OF_MEMORY
              ? absl::StatusCode::kResourceExhausted
              : absl::StatusCode::kInternal,
          fmt::format("{}: {}", call, ErrorName(result))};
}

}  // namespace graft::cuda
