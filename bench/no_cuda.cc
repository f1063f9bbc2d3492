// Stands in for the GPU benchmarks in a build without CUDA.
#include "graft/backends/cuda/cuda_device.h"
#include "graft/bench/engine.h"
#include "graft/bench/suites.h"

namespace graft::bench {

absl::StatusOr<DecodeResult> MeasureDecode(int gpu, const DecodeShape&) {
  return cuda::OpenDevice(gpu).status();
}

absl::StatusOr<std::vector<Comparison>> MeasureCacheCases(int gpu) {
  return cuda::OpenDevice(gpu).status();
}

absl::StatusOr<PromptResult> MeasurePrompt(int gpu, const PromptShape&) {
  return cuda::OpenDevice(gpu).status();
}

absl::StatusOr<PromptResult> MeasureBackward(int gpu, const PromptShape&) {
  return cuda::OpenDevice(gpu).status();
}

absl::StatusOr<StepResult> MeasureStep(int gpu, const Graph&,
                                       const StepSettings&) {
  return cuda::OpenDevice(gpu).status();
}

absl::StatusOr<EngineResult> MeasureEngine(int gpu, const Graph&,
                                           const EngineSettings&) {
  return cuda::OpenDevice(gpu).status();
}

}  // namespace graft::bench
