// Lays a dense call's work over the GPU, and launches it.
#pragma once

#include "graft/backends/cuda/flash/flash_config.h"
#include "graft/backends/cuda/flash/launch.h"

namespace graft::cuda {

struct FlashGrid {
  int row_tiles = 1;
  int splits = 1;
  int last_heads = 1;
  int64_t blocks = 0;
  int partial_rows = 0;
  bool merges_apart = false;
};

struct Heads {
  int64_t count = 0;
  int64_t blocks = 0;  // Of each.
  double bytes = 0;    // That the blocks of each share.
};

// How many heads run together at the end, if blocks differ in length.
int LastHeads(const Heads& heads, int64_t slots, const GpuLimits& limits);

// A dense call's grid needs no more scratch than this.
inline constexpr int64_t kMaxFlashCounters = 8192;
inline constexpr int64_t kMaxFlashPartialBytes = int64_t{32} << 20;

// Sized by the call's bounds alone: live lengths may change between launches.
FlashGrid ChooseFlashGrid(const attention::Call& call,
                          const FlashConfig& config, const GpuLimits& limits,
                          const FlashTuning& tuning = {});

struct FlashScratch {
  unsigned* counters = nullptr;  // Zero before a launch, and so after it.
  float* partials = nullptr;
  attention::Fault* fault = nullptr;
  int step = 1;  // Tells whose a fault is.
};

// The Hopper kernel needs one counter more than `blocks`, with or without
// splits.
absl::Status LaunchFlash(const Gpu& gpu, const Kernel& kernel,
                         const FlashConfig& config, const attention::Call& call,
                         const FlashLaunch& launch, int64_t blocks,
                         StreamHandle stream);

}  // namespace graft::cuda
