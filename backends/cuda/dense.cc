#include "graft/backends/cuda/dense.h"

#include <spdlog/spdlog.h>

#include "graft/backends/catalog.h"
#include "graft/ir/support/status.h"

namespace graft::cuda {

DensePlan::DensePlan(const attention::Call& call, const GpuLimits& limits,
                     Cudnn* cudnn, const FlashTuning& tuning)
    : tuning_(tuning) {
  std::string_view kernel = call.kernel;
  if (kernel == kCudnn) {
    absl::StatusOr<CudnnPlan<attention::Call>> plan =
        cudnn != nullptr ? cudnn->Plan(call) : Unavailable("the sizes vary");
    if (plan.ok()) {
      library_ = *std::move(plan);
      return;
    }
    kernel = limits.sm == 90 ? kFlashHopper : kFlashPrompt;
    spdlog::debug("{} stands in for cuDNN: {}", kernel, Message(plan.status()));
  }
  config_ =
      ChooseFlashConfig(call, {.kernel = kernel, .tuning = tuning}, limits);
  planned_ = ChooseFlashGrid(call, config_, limits, tuning);
}

std::vector<KernelSource> DensePlan::Sources() const {
  if (library_) return {};
  return {FlashSource(config_)};
}

int64_t DensePlan::CounterBytes(const FlashGrid& grid) const {
  const int64_t count =
      (grid.splits > 1 ? grid.blocks : 0) + (config_.hopper() ? 1 : 0);
  return CeilDiv(count * int64_t{sizeof(unsigned)}, 256) * 256;
}

int64_t DensePlan::workspace_bytes() const {
  if (library_) return library_->workspace_bytes;
  return CounterBytes(planned_) +
         (planned_.splits > 1
              ? planned_.blocks * planned_.partial_rows * config_.state_bytes()
              : 0);
}

absl::Status DensePlan::Launch(const Gpu& gpu, std::span<const Kernel> kernels,
                               const attention::Call& call, void* workspace,
                               FlashScratch scratch, StreamHandle stream,
                               const StepParams* append) const {
  if (library_) return library_->launch(call, workspace, stream);
  const FlashGrid grid = ChooseFlashGrid(call, config_, gpu.limits(), tuning_);
  if (scratch.counters == nullptr) {
    scratch.counters = static_cast<unsigned*>(workspace);
    scratch.partials = reinterpret_cast<float*>(
        static_cast<std::byte*>(workspace) + CounterBytes(grid));
    GRAFT_RETURN_IF_ERROR(gpu.Fill(workspace, 0, CounterBytes(grid), stream));
  }
  if (int64_t{call.params.group} * call.max_queries > INT32_MAX) {
    return OutOfRange(
        "{} queries in groups of {} heads are above the limit of {} rows",
        call.max_queries, call.params.group, INT32_MAX);
  }
  const FlashLaunch launch{.row_tiles = grid.row_tiles,
                           .splits = grid.splits,
                           .last_heads = grid.last_heads,
                           .step = scratch.step,
                           .partial_rows = grid.partial_rows,
                           .partials = scratch.partials,
                           .counters = scratch.counters,
                           .fault = scratch.fault,
                           .params = call.params};
  return append == nullptr ? LaunchFlash(gpu, kernels[0], config_, call, launch,
                                         grid.blocks, stream)
                           : gpu.Launch(kernels[0], grid.blocks,
                                        AppendLaunch{launch, *append}, stream,
                                        Ordering::kOverlapsPrevious);
}

}  // namespace graft::cuda
