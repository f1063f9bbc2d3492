// Lays a dense call's work over the GPU, and launches it.
#pragma once

#include "graft/backends/cuda/flash/flash_config.h"
#include "graft/backends/cuda/flash/launch.h"
#include "graft/backends/cuda/plan/launches.h"

namespace graft::cuda {

struct FlashGrid {
  int row_tiles = 1;
  int splits = 1;
  int last_heads = 1;
  int64_t blocks = 0;
  int partial_rows = 0;
  bool merges_apart = false;
  bool waits = false;  // The launch does not overlap the one before it.
};

struct Heads {
  int64_t count = 0;
  int64_t blocks = 0;  // Of each.
  double bytes = 0;    // That the blocks of each share.
};

// How many heads run together at the end, if blocks differ in length.
int LastHeads(const Heads& heads, int64_t slots, const DeviceInfo& gpu);

// Sized by the call's bounds alone: live lengths may change between launches.
FlashGrid ChooseFlashGrid(const attention::Call& call,
                          const FlashConfig& config, const DeviceInfo& gpu,
                          const FlashTuning& tuning = {});

absl::Status LaunchFlash(const LaunchSite& site, size_t kernel,
                         const FlashConfig& config, const attention::Call& call,
                         const FlashLaunch& launch, int64_t blocks);

struct DenseOptions {
  // The plan also serves every call that differs only in smaller sizes.
  bool serves_smaller = false;
  std::string append_functions;  // As for FlashSource.
  FlashTuning tuning;
};

// With one of the catalog's flash kernels.
Launches PlanDense(const attention::Call& call, std::string_view kernel,
                   const DeviceInfo& gpu, const DenseOptions& options = {});

}  // namespace graft::cuda
