#include "graft/backends/cuda/dense.h"

#include <spdlog/spdlog.h>

#include "graft/backends/catalog.h"
#include "graft/ir/support/status.h"

namespace graft::cuda {
namespace {

template <class Plan>
absl::Status Take(absl::StatusOr<Plan> plan, std::optional<Plan>& into) {
  GRAFT_ASSIGN_OR_RETURN(into, std::move(plan));
  return absl::OkStatus();
}

}  // namespace

DensePlan::DensePlan(const attention::Call& call, const GpuLimits& limits,
                     Cudnn* cudnn, const FlashTuning& tuning)
    : tuning_(tuning) {
  std::string_view kernel = call.kernel;
  if (kernel == kCudnn || kernel == kCudnnPadded) {
    const absl::Status refusal =
        cudnn == nullptr   ? Unavailable("no one plan serves these sizes")
        : kernel == kCudnn ? Take(cudnn->Plan(call), library_)
                           : Take(PaddedCudnn::Create(*cudnn, call), padded_);
    if (refusal.ok()) return;
    kernel = limits.sm == 90 ? kFlashHopper : kFlashPrompt;
    spdlog::debug("{} stands in for cuDNN: {}", kernel, Message(refusal));
  }
  config_ =
      ChooseFlashConfig(call, {.kernel = kernel, .tuning = tuning}, limits);
  planned_ = ChooseFlashGrid(call, config_, limits, tuning);
  // Smaller calls have only the kernels of this one.
  if (!planned_.merges_apart) tuning_.launches = 1;
}

std::vector<KernelSource> DensePlan::Sources(
    std::string_view append_functions) const {
  if (library_) return {};
  if (padded_) return {PaddedCudnn::Source()};
  std::vector sources = {FlashSource(config_, append_functions)};
  if (planned_.merges_apart) sources.push_back(MergeSource(config_));
  return sources;
}

int64_t DensePlan::CounterBytes(const FlashGrid& grid) const {
  const int64_t count =
      (grid.splits > 1 && !grid.merges_apart ? grid.blocks : 0) +
      (config_.hopper() ? 1 : 0);
  return RoundUp(count * int64_t{sizeof(unsigned)}, 256);
}

int64_t DensePlan::workspace_bytes() const {
  if (library_) return library_->workspace_bytes;
  if (padded_) return padded_->workspace_bytes();
  return CounterBytes(planned_) +
         (planned_.splits > 1
              ? planned_.blocks * planned_.partial_rows * config_.state_bytes()
              : 0);
}

absl::Status DensePlan::Launch(const Gpu& gpu, std::span<const Kernel> kernels,
                               const attention::Call& call, void* workspace,
                               FlashScratch scratch, StreamHandle stream,
                               const std::optional<StepParams>& append) const {
  if (library_) return library_->launch(call, workspace, stream);
  if (padded_) return padded_->Launch(gpu, kernels[0], call, workspace, stream);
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
                           .merges_apart = grid.merges_apart,
                           .partials = scratch.partials,
                           .counters = scratch.counters,
                           .fault = scratch.fault,
                           .params = call.params};
  GRAFT_RETURN_IF_ERROR(!append
                            ? LaunchFlash(gpu, kernels[0], config_, call,
                                          launch, grid.blocks, stream)
                            : gpu.Launch(kernels[0], grid.blocks,
                                         AppendLaunch{launch, *append}, stream,
                                         Ordering::kOverlapsPrevious));
  if (!grid.merges_apart) return absl::OkStatus();
  return gpu.Launch(kernels[1], grid.blocks, launch, stream,
                    Ordering::kOverlapsPrevious);
}

}  // namespace graft::cuda
