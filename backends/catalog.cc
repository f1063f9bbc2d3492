#include "graft/backends/catalog.h"

#include <array>
#include <string>

namespace graft {
namespace {

struct KnownGpu {
  int sm;
  DeviceSpeed speed;
};

// Data-sheet rates of T4, A100, A10, L40S, H100, B200 and RTX 5090. The launch
// time is that of a small kernel in a CUDA graph.
constexpr std::array<KnownGpu, 7> kKnownGpus = {{
    {75, {2.5, 0.32e6, 8e6, 65e6}},
    {80, {2.0, 2.04e6, 19e6, 312e6}},
    {86, {2.0, 0.60e6, 31e6, 125e6}},
    {89, {1.5, 0.86e6, 91e6, 362e6}},
    {90, {1.5, 3.35e6, 67e6, 989e6}},
    {100, {1.5, 8.00e6, 75e6, 2250e6}},
    {120, {1.5, 1.79e6, 105e6, 210e6}},
}};

}  // namespace

std::vector<KernelEnvelope> BuiltinKernels() {
  KernelEnvelope general{.name = std::string(kFlashGeneral),
                         .sm = {70, INT32_MAX},
                         .dtypes = {DType::kF16, DType::kBF16, DType::kF32},
                         .head_dim = {1, kMaxHeadDim},
                         .cost = KernelCost{2.5, 0.7, 0.15, false}};
  for (size_t i = 0; i < EnumNames(Feature{}).size(); ++i)
    general.features.insert(static_cast<Feature>(i));
  general.features.erase(Feature::kState);
  general.features.erase(Feature::kScoreProgram);

  KernelEnvelope prompt = general;
  prompt.name = kFlashPrompt;
  prompt.sm.min = 80;
  prompt.dtypes.erase(DType::kF32);
  prompt.cost = {2.5, 0.7, 0.2, true};

  KernelEnvelope decode = prompt;
  decode.name = kFlashDecode;
  decode.queries.max = kMaxDecodeQueries;
  decode.cost = {2, 0.95, 0.2, true};

  KernelEnvelope cpu = general;
  cpu.name = kCpuFlash;
  cpu.backend = Backend::kCpu;
  cpu.sm = {0, 0};
  cpu.head_dim.max = INT32_MAX;
  cpu.features.insert(Feature::kScoreProgram);
  cpu.cost.reset();
  KernelEnvelope cpu_linear = cpu;
  cpu_linear.name = kCpuLinear;
  cpu_linear.kind = AttentionKind::kLinear;
  cpu_linear.features = {Feature::kCausal, Feature::kValueDim, Feature::kState};
  return {decode, prompt, general, cpu, cpu_linear};
}

DeviceInfo CpuInfo() { return {.backend = Backend::kCpu, .name = "host"}; }

DeviceInfo TypicalGpu(int sm) {
  DeviceInfo info{.backend = Backend::kCuda,
                  .name = "assumed",
                  .sm = sm,
                  .speed = kKnownGpus[0].speed};
  for (const KnownGpu& known : kKnownGpus) {
    if (known.sm <= sm) info.speed = known.speed;
  }
  return info;
}

}  // namespace graft
