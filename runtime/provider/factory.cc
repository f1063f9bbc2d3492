// The two functions by which ONNX Runtime loads the library as a provider.
#include "graft/c_api.h"
#include "graft/runtime/provider/provider.h"

namespace graft::onnx {
namespace {

// Tensors are in host memory, so to ONNX Runtime the device is the CPU.
OrtStatus* ListDevices(OrtEpFactory* factory,
                       const OrtHardwareDevice* const* hardware, size_t count,
                       OrtEpDevice** devices, size_t room,
                       size_t* listed) noexcept {
  *listed = 0;
  return ToHost([&] {
    for (size_t i = 0; i < count && *listed == 0 && room > 0; ++i) {
      if (Ort::ConstHardwareDevice(hardware[i]).Type() !=
          OrtHardwareDeviceType_CPU)
        continue;
      Ort::ThrowOnError(Ort::GetEpApi().CreateEpDevice(
          factory, hardware[i], nullptr, nullptr, devices));
      *listed = 1;
    }
    return absl::OkStatus();
  });
}

OrtStatus* CreateProvider(OrtEpFactory*, const OrtHardwareDevice* const*,
                          const OrtKeyValuePairs* const*, size_t,
                          const OrtSessionOptions* options,
                          const OrtLogger* logger, OrtEp** ep) noexcept {
  return ToHost([&] {
    GRAFT_ASSIGN_OR_RETURN(
        std::unique_ptr<Provider> provider,
        Provider::Create(Ort::ConstSessionOptions(options), logger));
    *ep = provider.release();
    return absl::OkStatus();
  });
}

OrtEpFactory MakeFactory() {
  OrtEpFactory factory{ORT_API_VERSION};
  factory.GetName = [](const OrtEpFactory*) noexcept { return kProviderName; };
  factory.GetVendor = [](const OrtEpFactory*) noexcept { return "Graft"; };
  factory.GetVendorId = [](const OrtEpFactory*) noexcept {
    return uint32_t{0};
  };
  factory.GetVersion = [](const OrtEpFactory*) noexcept {
    return graft_version();
  };
  factory.GetSupportedDevices = ListDevices;
  factory.CreateEp = CreateProvider;
  factory.ReleaseEp = [](OrtEpFactory*, OrtEp* ep) noexcept {
    delete static_cast<Provider*>(ep);
  };
  factory.CreateAllocator =
      [](OrtEpFactory*, const OrtMemoryInfo*, const OrtKeyValuePairs*,
         OrtAllocator** allocator) noexcept -> OrtStatus* {
    *allocator = nullptr;
    return nullptr;
  };
  factory.ReleaseAllocator = [](OrtEpFactory*, OrtAllocator*) noexcept {};
  factory.CreateDataTransfer =
      [](OrtEpFactory*, OrtDataTransferImpl** transfer) noexcept -> OrtStatus* {
    *transfer = nullptr;
    return nullptr;
  };
  factory.IsStreamAware = [](const OrtEpFactory*) noexcept { return false; };
  return factory;
}

}  // namespace
}  // namespace graft::onnx

extern "C" {
#pragma GCC visibility push(default)

OrtStatus* CreateEpFactories(const char*, const OrtApiBase* base,
                             const OrtLogger*, OrtEpFactory** factories,
                             size_t room, size_t* count) {
  *count = 0;
  const OrtApi* api = base->GetApi(ORT_API_VERSION);
  if (api == nullptr) {
    const std::string text =
        fmt::format("Graft needs ONNX Runtime 1.{} or later, but this is {}",
                    ORT_API_VERSION, base->GetVersionString());
    return base->GetApi(1)->CreateStatus(ORT_FAIL, text.c_str());
  }
  Ort::InitApi(api);
  if (room > 0)
    factories[(*count)++] = new OrtEpFactory(graft::onnx::MakeFactory());
  return nullptr;
}

OrtStatus* ReleaseEpFactory(OrtEpFactory* factory) {
  delete factory;
  return nullptr;
}

#pragma GCC visibility pop
}
