#include "graft/backends/cuda/context/gpu.h"

#include <absl/cleanup/cleanup.h>

#include <algorithm>
#include <set>

#include "graft/backends/catalog.h"
#include "graft/backends/cuda/driver/cudnn_library.h"
#include "graft/backends/cuda/driver/driver.h"
#include "graft/ir/support/file.h"
#include "graft/ir/support/parallel.h"
#include "graft/ir/support/progress.h"

namespace graft::cuda {
namespace {

// Graphs have had edges for programmatic dependent launches since CUDA 12.3.
constexpr int kRecordsOverlapsSince = 12030;

int Attribute(CUdevice device, CUdevice_attribute attribute) {
  int value = 0;
  Driver().cuDeviceGetAttribute(&value, attribute, device);
  return value;
}

}  // namespace

absl::StatusOr<DeviceInfo> Gpu::Describe(int ordinal) {
  GRAFT_RETURN_IF_ERROR(LoadDriver().status());
  const std::vector<int> architectures = GpuArchitectures();
  if (ordinal < 0 || ordinal >= std::ssize(architectures))
    return OutOfRange("there is no cuda:{}; the driver sees {} GPUs", ordinal,
                      architectures.size());
  CUdevice device = 0;
  std::array<char, 256> name = {};
  GRAFT_RETURN_IF_ERROR(GRAFT_CU(cuDeviceGet, &device, ordinal));
  GRAFT_RETURN_IF_ERROR(
      GRAFT_CU(cuDeviceGetName, name.data(), name.size() - 1, device));
  DeviceInfo info = TypicalGpu(architectures[ordinal]);
  info.ordinal = ordinal;
  info.name = name.data();
  if (CudnnVersion().ok()) info.libraries.emplace(kCudnn);
  info.multiprocessors =
      Attribute(device, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  info.shared_per_block =
      Attribute(device, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
  info.shared_per_multiprocessor = Attribute(
      device, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR);
  info.l2_bytes = Attribute(device, CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE);
  size_t memory = 0;
  GRAFT_RETURN_IF_ERROR(GRAFT_CU(cuDeviceTotalMem, &memory, device));
  info.memory_bytes = static_cast<int64_t>(memory);
  // Kilohertz and bits, at two transfers a cycle.
  const double bandwidth =
      Attribute(device, CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE) / 4e3 *
      Attribute(device, CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH);
  if (info.speed && bandwidth > 0) info.speed->bytes_per_us = bandwidth;
  GRAFT_RETURN_IF_ERROR(In(info.ToString(), TargetFor(info.sm).status()));
  return info;
}

absl::Status Gpu::Start(int ordinal, int as_sm) {
  GRAFT_ASSIGN_OR_RETURN(info_, Describe(ordinal));
  if (as_sm > info_.sm)
    return Unavailable("{} cannot stand in for sm_{}", info_.ToString(), as_sm);
  CUdevice device = 0;
  GRAFT_RETURN_IF_ERROR(GRAFT_CU(cuDeviceGet, &device, ordinal));
  GRAFT_RETURN_IF_ERROR(GRAFT_CU(cuDevicePrimaryCtxRetain, &context_, device));
  GRAFT_ASSIGN_OR_RETURN(target_, TargetFor(as_sm > 0 ? as_sm : info_.sm));
  if (as_sm > 0 && as_sm != info_.sm) {
    const DeviceInfo older = TypicalGpu(as_sm);
    info_.shared_per_block =
        std::min(info_.shared_per_block, older.shared_per_block);
    info_.shared_per_multiprocessor = std::min(info_.shared_per_multiprocessor,
                                               older.shared_per_multiprocessor);
    info_.sm = as_sm;
    info_.libraries.clear();
    target_.portable = true;
  }
  return absl::OkStatus();
}

absl::StatusOr<Gpu*> Gpu::Open(int ordinal, int as_sm) {
  struct Registry {
    std::mutex mutex;
    std::map<std::pair<int, int>, std::unique_ptr<Gpu>> gpus;
  };
  static auto* const kRegistry = new Registry;
  const std::scoped_lock lock(kRegistry->mutex);
  std::unique_ptr<Gpu>& entry = kRegistry->gpus[{ordinal, as_sm}];
  if (entry == nullptr) {
    std::unique_ptr<Gpu> gpu(new Gpu);
    GRAFT_RETURN_IF_ERROR(gpu->Start(ordinal, as_sm));
    entry = std::move(gpu);
  }
  return entry.get();
}

Gpu::Scope::Scope(const Gpu& gpu) {
  CUcontext current = nullptr;
  Driver().cuCtxGetCurrent(&current);
  pushed_ = current != gpu.context_;
  if (pushed_) Driver().cuCtxPushCurrent(gpu.context_);
}

Gpu::Scope::~Scope() {
  if (pushed_) Driver().cuCtxPopCurrent(nullptr);
}

absl::StatusOr<Buffer> Gpu::Allocate(int64_t bytes) const {
  const Scope scope(*this);
  CUdeviceptr address = 0;
  const CUresult result =
      Driver().cuMemAlloc(&address, std::max<int64_t>(bytes, 1));
  if (result == CUDA_ERROR_OUT_OF_MEMORY) {
    return ResourceExhausted(
        "cannot allocate {} bytes on {}, which has {} left", bytes,
        info_.ToString(), FreeBytes().value_or(0));
  }
  GRAFT_RETURN_IF_ERROR(Check(result, "cuMemAlloc"));
  ++allocations_;
  // NOLINTNEXTLINE(performance-no-int-to-ptr): the driver gives addresses as
  // integers.
  return Buffer(reinterpret_cast<void*>(address), [this](void* data) {
    const Scope inner(*this);
    Driver().cuMemFree(ToDevicePointer(data));
  });
}

absl::StatusOr<Buffer> Gpu::AllocatePinned(int64_t bytes) const {
  const Scope scope(*this);
  void* address = nullptr;
  GRAFT_RETURN_IF_ERROR(
      GRAFT_CU(cuMemHostAlloc, &address, std::max<int64_t>(bytes, 1), 0));
  ++allocations_;
  return Buffer(address, [this](void* data) {
    const Scope inner(*this);
    Driver().cuMemFreeHost(data);
  });
}

absl::StatusOr<int64_t> Gpu::FreeBytes() const {
  const Scope scope(*this);
  size_t free = 0;
  size_t total = 0;
  GRAFT_RETURN_IF_ERROR(GRAFT_CU(cuMemGetInfo, &free, &total));
  return static_cast<int64_t>(free);
}

absl::StatusOr<std::shared_ptr<CUstream_st>> Gpu::NewStream() const {
  const Scope scope(*this);
  CUstream stream = nullptr;
  GRAFT_RETURN_IF_ERROR(
      GRAFT_CU(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING));
  return std::shared_ptr<CUstream_st>(stream, Driver().cuStreamDestroy);
}

absl::StatusOr<Kernel> Gpu::LoadImage(const std::string& image,
                                      const KernelSource& source) const {
  const Scope scope(*this);
  const RelaxedCapture relaxed;
  CUmodule module = nullptr;
  Kernel kernel{nullptr, source.threads, source.shared_bytes};
  GRAFT_RETURN_IF_ERROR(GRAFT_CU(cuModuleLoadData, &module, image.c_str()));
  ++kernel_loads_;
  GRAFT_RETURN_IF_ERROR(
      GRAFT_CU(cuModuleGetFunction, &kernel.function, module, "kernel"));
  GRAFT_RETURN_IF_ERROR(GRAFT_CU(
      cuFuncSetAttribute, kernel.function,
      CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, source.shared_bytes));
  if (source.leaves_room) {
    GRAFT_RETURN_IF_ERROR(
        GRAFT_CU(cuFuncSetAttribute, kernel.function,
                 CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT,
                 CU_SHAREDMEM_CARVEOUT_MAX_SHARED));
  }
  GRAFT_RETURN_IF_ERROR(GRAFT_CU(cuOccupancyMaxActiveBlocksPerMultiprocessor,
                                 &kernel.blocks_per_multiprocessor,
                                 kernel.function, source.threads,
                                 source.shared_bytes));
  return kernel;
}

absl::StatusOr<std::vector<Kernel>> Gpu::Load(
    std::span<const KernelSource> sources) {
  std::vector<const KernelSource*> missing;
  {
    const std::scoped_lock lock(mutex_);
    std::set<std::string_view> seen;
    for (const KernelSource& source : sources) {
      if (!kernels_.contains(source.text) && seen.insert(source.text).second)
        missing.push_back(&source);
    }
  }
  std::vector<absl::StatusOr<std::string>> images(missing.size());
  Progress progress("Compiling kernels", std::ssize(missing));
  ParallelFor(missing.size(), [&](size_t i) {
    images[i] = CompileCached(missing[i]->text, target_, CacheFolder());
    progress.Advance();
  });
  const std::scoped_lock lock(mutex_);
  for (size_t i = 0; i < missing.size(); ++i) {
    GRAFT_RETURN_IF_ERROR(images[i].status());
    if (kernels_.contains(missing[i]->text)) continue;
    GRAFT_ASSIGN_OR_RETURN(const Kernel kernel,
                           LoadImage(*images[i], *missing[i]));
    kernels_.emplace(missing[i]->text, kernel);
  }
  std::vector<Kernel> kernels;
  kernels.reserve(sources.size());
  for (const KernelSource& source : sources)
    kernels.push_back(kernels_[source.text]);
  return kernels;
}

absl::StatusOr<Kernel> Gpu::Load(const KernelSource& source) {
  GRAFT_ASSIGN_OR_RETURN(const std::vector<Kernel> kernels, Load({&source, 1}));
  return kernels[0];
}

absl::Status Gpu::LaunchWith(const Kernel& kernel, int64_t blocks,
                             const void* params, StreamHandle stream,
                             Ordering ordering) const {
  if (blocks == 0) return absl::OkStatus();
  if (blocks > INT32_MAX)
    return OutOfRange("a launch of {} blocks is above the limit of {}", blocks,
                      INT32_MAX);
  const Scope scope(*this);
  const bool overlaps = ordering == Ordering::kOverlapsPrevious &&
                        target_.sm >= 90 &&
                        Driver().version >= kRecordsOverlapsSince;
  CUlaunchAttribute early = {
      .id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION};
  early.value.programmaticStreamSerializationAllowed = 1;
  const CUlaunchConfig config = {
      .gridDimX = static_cast<unsigned>(blocks),
      .gridDimY = 1,
      .gridDimZ = 1,
      .blockDimX = static_cast<unsigned>(kernel.threads),
      .blockDimY = 1,
      .blockDimZ = 1,
      .sharedMemBytes = static_cast<unsigned>(kernel.shared_bytes),
      .hStream = stream,
      .attrs = &early,
      .numAttrs = overlaps ? 1U : 0U};
  void* argument = const_cast<void*>(params);
  return GRAFT_CU(cuLaunchKernelEx, &config, kernel.function, &argument,
                  nullptr);
}

absl::Status Gpu::Write(void* to, const void* from, int64_t bytes,
                        StreamHandle stream) const {
  const Scope scope(*this);
  // Pageable memory has been staged by the time this returns.
  return bytes == 0 ? absl::OkStatus()
                    : GRAFT_CU(cuMemcpyHtoDAsync, ToDevicePointer(to), from,
                               bytes, stream);
}

absl::Status Gpu::Read(void* to, const void* from, int64_t bytes,
                       StreamHandle stream) const {
  const Scope scope(*this);
  if (bytes > 0)
    GRAFT_RETURN_IF_ERROR(
        GRAFT_CU(cuMemcpyDtoHAsync, to, ToDevicePointer(from), bytes, stream));
  return Wait(stream);
}

absl::Status Gpu::Copy(void* to, const void* from, int64_t bytes,
                       StreamHandle stream) const {
  const Scope scope(*this);
  return bytes == 0 ? absl::OkStatus()
                    : GRAFT_CU(cuMemcpyAsync, ToDevicePointer(to),
                               ToDevicePointer(from), bytes, stream);
}

absl::Status Gpu::Fill(void* to, uint8_t byte, int64_t bytes,
                       StreamHandle stream) const {
  const Scope scope(*this);
  return bytes == 0 ? absl::OkStatus()
                    : GRAFT_CU(cuMemsetD8Async, ToDevicePointer(to), byte,
                               bytes, stream);
}

absl::Status Gpu::SetWord(void* to, uint32_t word, StreamHandle stream) const {
  const Scope scope(*this);
  return GRAFT_CU(cuMemsetD32Async, ToDevicePointer(to), word, 1, stream);
}

absl::Status Gpu::Wait(StreamHandle stream) const {
  const Scope scope(*this);
  return GRAFT_CU(cuStreamSynchronize, stream);
}

absl::StatusOr<Recording> Gpu::Record(
    StreamHandle stream, const std::function<absl::Status()>& launches) const {
  const Scope scope(*this);
  GRAFT_RETURN_IF_ERROR(
      GRAFT_CU(cuStreamBeginCapture, stream, CU_STREAM_CAPTURE_MODE_RELAXED));
  absl::Status status = launches();
  CUgraph graph = nullptr;
  status.Update(GRAFT_CU(cuStreamEndCapture, stream, &graph));
  const std::unique_ptr<CUgraph_st, decltype(DriverApi::cuGraphDestroy)> owner(
      graph, Driver().cuGraphDestroy);
  GRAFT_RETURN_IF_ERROR(status);
  CUgraphExec executable = nullptr;
  GRAFT_RETURN_IF_ERROR(
      GRAFT_CU(cuGraphInstantiateWithFlags, &executable, graph, 0));
  ++recordings_;
  return Recording(executable, Driver().cuGraphExecDestroy);
}

absl::StatusOr<bool> Gpu::IsRecording(StreamHandle stream) const {
  const Scope scope(*this);
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  GRAFT_RETURN_IF_ERROR(GRAFT_CU(cuStreamIsCapturing, stream, &status));
  return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

absl::Status Gpu::Replay(const Recording& recording,
                         StreamHandle stream) const {
  const Scope scope(*this);
  return GRAFT_CU(cuGraphLaunch, recording.get(), stream);
}

absl::StatusOr<double> Gpu::Time(const Recording& recording,
                                 StreamHandle stream) const {
  const Scope scope(*this);
  std::array<CUevent, 2> events = {};
  const absl::Cleanup destroy = [&] {
    for (CUevent event : events) {
      if (event != nullptr) Driver().cuEventDestroy(event);
    }
  };
  for (CUevent& event : events)
    GRAFT_RETURN_IF_ERROR(GRAFT_CU(cuEventCreate, &event, CU_EVENT_DEFAULT));
  // The first replay keeps the GPU busy while the timed one is queued, so the
  // host's time to launch it does not count.
  GRAFT_RETURN_IF_ERROR(Replay(recording, stream));
  GRAFT_RETURN_IF_ERROR(GRAFT_CU(cuEventRecord, events[0], stream));
  GRAFT_RETURN_IF_ERROR(Replay(recording, stream));
  GRAFT_RETURN_IF_ERROR(GRAFT_CU(cuEventRecord, events[1], stream));
  GRAFT_RETURN_IF_ERROR(GRAFT_CU(cuEventSynchronize, events[1]));
  float milliseconds = 0;
  GRAFT_RETURN_IF_ERROR(
      GRAFT_CU(cuEventElapsedTime, &milliseconds, events[0], events[1]));
  return 1e3 * milliseconds;
}

}  // namespace graft::cuda
