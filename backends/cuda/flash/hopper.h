// What the host does for the Hopper kernels alone.
#pragma once

#include "graft/backends/cuda/codegen/kernel_text.h"
#include "graft/backends/cuda/codegen/warpgroup_text.h"
#include "graft/backends/cuda/flash/flash_config.h"
#include "graft/backends/cuda/flash/launch.h"

namespace graft::cuda {

// Describes [batch, head, token, channel] of a half type to TMA, in
// boxes of one panel; false if that cannot address it. The kernel takes index 0
// on an axis of stride 0.
bool DescribeTokens(const attention::Strided& tensor,
                    const std::array<int64_t, 4>& shape, int box_tokens,
                    CopyMap& map);

// Fills in the shape of the block.
void ChooseHopperBlock(const attention::Call& call, const FlashTuning& tuning,
                       const DeviceInfo& gpu, FlashConfig& config);

// Adds the members of Config that only this kernel has.
void AddHopperConfig(const FlashConfig& config, ConfigText& text);

// The first of `launch.counters` hands out the `tickets` pieces of work.
absl::Status LaunchOnHopper(const Gpu& gpu, const Kernel& kernel,
                            const FlashConfig& config,
                            const attention::Call& call,
                            const FlashLaunch& launch, int64_t tickets,
                            StreamHandle stream);

}  // namespace graft::cuda
