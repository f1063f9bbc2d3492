// What the host does for the Hopper flash kernel alone.
#pragma once

#include "graft/backends/cuda/flash_config.h"
#include "graft/backends/cuda/kernel_text.h"
#include "graft/backends/cuda/kernels/flash/launch.h"

namespace graft::cuda {

// Fills in the shape of the block.
void ChooseHopperBlock(const attention::Call& call, const FlashTuning& tuning,
                       const GpuLimits& limits, FlashConfig& config);

// Adds the members of Config that only this kernel has.
void AddHopperConfig(const FlashConfig& config, ConfigText& text);

// The first of `launch.counters` hands out the `tickets` pieces of work.
absl::Status LaunchOnHopper(const Gpu& gpu, const Kernel& kernel,
                            const FlashConfig& config,
                            const attention::Call& call,
                            const FlashLaunch& launch, int64_t tickets,
                            StreamHandle stream);

}  // namespace graft::cuda
