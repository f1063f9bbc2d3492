#include "graft/backends/catalog.h"

#include <array>
#include <string>

namespace graft {
namespace {

struct KnownGpu {
  int sm;
  DeviceSpeed speed;
  int multiprocessors;
  int shared_kilobytes;  // Of each.
  int l2_megabytes;
  int memory_gigabytes;
};

// Data sheets of T4, A100, A10, L40S, H100, B200 and RTX 5090. The launch
// time is that of a small kernel in a CUDA graph.
constexpr std::array<KnownGpu, 7> kKnownGpus = {{
    {75, {2.5, 0.32e6, 8e6, 65e6}, 40, 64, 4, 16},
    {80, {2.0, 2.04e6, 19e6, 312e6}, 108, 164, 40, 80},
    {86, {2.0, 0.60e6, 31e6, 125e6}, 72, 100, 6, 24},
    {89, {1.5, 0.86e6, 91e6, 362e6}, 142, 100, 96, 48},
    {90, {1.5, 3.35e6, 67e6, 989e6}, 132, 228, 50, 80},
    {100, {1.5, 8.00e6, 75e6, 2250e6}, 148, 228, 126, 180},
    {120, {1.5, 1.79e6, 105e6, 210e6}, 170, 100, 96, 32},
}};

KernelEnvelope General() {
  KernelEnvelope kernel{
      .name = std::string(kFlashGeneral),
      .sm = {70, INT32_MAX},
      .dtypes = {DType::kF16, DType::kBF16, DType::kF32},
      .head_dim = {1, kMaxWideHeadDim},
      .cost = KernelCost{2.5, 0.7, 0.15, false, 1, 64},
      .refuses = {Quirk::kRaggedLatent},
      .shared_memory = {{DType::kF32, kMaxHeadDim + 1, 90112}},
      .max_value_dim = kMaxWideValueDim};
  for (size_t i = 0; i < EnumNames(Feature{}).size(); ++i)
    kernel.features.insert(static_cast<Feature>(i));
  for (const Feature feature :
       {Feature::kState, Feature::kDeterministic, Feature::kNoLogSumExp,
        Feature::kDecay, Feature::kChannelDecay, Feature::kDelta})
    kernel.features.erase(feature);
  return kernel;
}

KernelEnvelope OnTensorCores(std::string_view name, const KernelCost& cost) {
  KernelEnvelope kernel = General();
  kernel.name = name;
  kernel.sm.min = 80;
  kernel.dtypes.erase(DType::kF32);
  kernel.cost = cost;
  return kernel;
}

KernelEnvelope Linear(std::string_view name, const KernelCost& cost) {
  KernelEnvelope kernel = General();
  kernel.name = name;
  kernel.kind = AttentionKind::kLinear;
  kernel.head_dim.max = kMaxHeadDim;
  if (cost.tensor_cores) kernel.sm.min = 80;
  kernel.features = {Feature::kCausal, Feature::kValueDim, Feature::kState};
  kernel.cost = cost;
  return kernel;
}

KernelEnvelope Recurrent(std::string_view name, const KernelCost& cost) {
  KernelEnvelope kernel = Linear(name, cost);
  kernel.kind = AttentionKind::kRecurrent;
  kernel.features = {Feature::kValueDim, Feature::kState, Feature::kDecay,
                     Feature::kChannelDecay, Feature::kDelta};
  return kernel;
}

// For the GPUs and types of a forward kernel.
KernelEnvelope Backward(std::string_view name, KernelEnvelope kernel,
                        const KernelCost& cost) {
  kernel.name = name;
  kernel.kind = AttentionKind::kBackward;
  kernel.head_dim.max = kMaxBackwardHeadDim;
  // Sums of two lengths are 32-bit.
  kernel.queries.max = kernel.keys.max = 1 << 29;
  if (kernel.library.empty()) {
    kernel.features = {Feature::kCausal,     Feature::kWindow,
                       Feature::kSoftcap,    Feature::kValueDim,
                       Feature::kOffset,     Feature::kDeterministic,
                       Feature::kNoLogSumExp};
    if (name != kBackwardHopper)
      kernel.features.insert({Feature::kBias, Feature::kMask});
  }
  kernel.cost = cost;
  return kernel;
}

KernelEnvelope OnCpu(std::string_view name, KernelEnvelope kernel) {
  kernel.name = name;
  kernel.backend = Backend::kCpu;
  kernel.sm = {0, 0};
  kernel.head_dim.max = kernel.max_value_dim = INT32_MAX;
  kernel.shared_memory.clear();
  kernel.cost = KernelCost{1, 0.7, 0.6};
  return kernel;
}

}  // namespace

// The shares of the tensor-core kernels are what `graft bench` shows on an
// H100. Those of the others are estimates.
std::vector<KernelEnvelope> BuiltinKernels() {
  KernelEnvelope decode =
      OnTensorCores(kFlashDecode, {2, 0.95, 0.185, true, 1, 128});
  decode.queries.max = kMaxDecodeQueries;

  const KernelEnvelope prompt =
      OnTensorCores(kFlashPrompt, {4, 0.7, 0.32, true, 64, 64});

  KernelEnvelope hopper =
      OnTensorCores(kFlashHopper, {3, 0.85, 0.6, true, 128, 128});
  hopper.sm = {90, 90};
  hopper.features.erase(Feature::kQuantisedKv);

  KernelEnvelope cudnn = OnTensorCores(kCudnn, {4, 0.7, 0.57, true, 128, 128});
  cudnn.head_dim.max = kMaxHeadDim;
  cudnn.head_dim_step = 8;
  cudnn.features = {Feature::kCausal, Feature::kWindow, Feature::kValueDim};
  cudnn.library = kCudnn;
  for (size_t i = 0; i < EnumNames(Quirk{}).size(); ++i)
    cudnn.refuses.insert(static_cast<Quirk>(i));
  // The copies pay only on GPUs whose tensor cores mma.sync cannot fill.
  KernelEnvelope padded = cudnn;
  padded.name = kCudnnPadded;
  padded.sm = {90, 119};
  padded.cost = {8, 0.25, 0.45, true, 128, 128};
  cudnn.fixed_sizes = true;

  KernelEnvelope tf32 =
      OnTensorCores(kFlashTf32, {2.5, 0.7, 0.06, true, 64, 64});
  tf32.dtypes = {DType::kF32};
  tf32.head_dim.max = 128;
  for (const Feature feature :
       {Feature::kQuantisedKv, Feature::kLatent, Feature::kKeyList})
    tf32.features.erase(feature);

  KernelEnvelope linear_hopper =
      Linear(kLinearHopper, {3, 0.65, 0.3, true, 64});
  linear_hopper.sm = hopper.sm;
  linear_hopper.dtypes = {DType::kBF16};
  linear_hopper.head_dim.max = 128;
  KernelEnvelope chunked = Linear(kLinearChunked, {3, 0.55, 0.15, true, 32});
  // The blocks that do not fit the 99 KB of some GPUs.
  chunked.shared_memory = {{DType::kF16, 193, 115456},
                           {DType::kF32, 97, 109312},
                           {DType::kF32, 129, 150272},
                           {DType::kF32, 193, 191232}};
  const KernelEnvelope recurrent =
      Linear(kLinearRecurrent, {2, 0.5, 0.02, false});
  const KernelEnvelope tokens =
      Recurrent(kRecurrenceTokens, {1, 0.9, 0.1, false});
  KernelEnvelope in_chunks =
      Recurrent(kRecurrenceChunked, {3, 0.4, 0.08, true, 32});
  in_chunks.dtypes = {DType::kBF16};
  in_chunks.head_dim_step = 8;
  const KernelEnvelope backward =
      Backward(kBackwardGeneral, General(), {4, 0.4, 0.1, false});
  return {decode,
          prompt,
          hopper,
          cudnn,
          padded,
          tf32,
          General(),
          linear_hopper,
          chunked,
          recurrent,
          in_chunks,
          tokens,
          Backward(kBackwardMma, prompt, {4, 0.4, 0.26, true}),
          Backward(kBackwardHopper, hopper, {4, 0.5, 0.43, true}),
          Backward(kBackwardCudnn, cudnn, {8, 0.15, 0.5, true}),
          Backward(kBackwardTf32, tf32, {4, 0.4, 0.044, true}),
          backward,
          OnCpu(kCpuFlash, General()),
          OnCpu(kCpuLinear, recurrent),
          OnCpu(kCpuRecurrence, tokens),
          OnCpu(kCpuBackward, backward)};
}

// A nominal CPU of a few cores, so that choices are the same on every host.
DeviceInfo CpuInfo() {
  return {.backend = Backend::kCpu,
          .name = "host",
          .speed = DeviceSpeed{0.5, 20e3, 200e3, 200e3}};
}

DeviceInfo TypicalGpu(int sm) {
  KnownGpu nearest = kKnownGpus[0];
  for (const KnownGpu& known : kKnownGpus) {
    if (known.sm <= sm) nearest = known;
  }
  // From sm_80 on, the system keeps a kilobyte of each block's shared memory.
  return {.backend = Backend::kCuda,
          .name = "assumed",
          .sm = sm,
          .speed = nearest.speed,
          .multiprocessors = nearest.multiprocessors,
          .shared_per_block = (nearest.shared_kilobytes - (sm < 80 ? 0 : 1))
                              << 10,
          .shared_per_multiprocessor = nearest.shared_kilobytes << 10,
          .l2_bytes = int64_t{nearest.l2_megabytes} << 20,
          .memory_bytes = int64_t{nearest.memory_gigabytes} << 30};
}

}  // namespace graft
