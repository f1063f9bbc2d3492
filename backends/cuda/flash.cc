#include "graft/backends/cuda/flash.h"

#include <algorithm>

#include "graft/ir/support/status.h"

namespace graft::cuda {
namespace {

using attention::Call;

constexpr double kBlockBytesPerUs = 50e3;
constexpr double kWaveUs = 0.5;
constexpr double kMergeUs = 1.2;
constexpr double kMergeBytesPerUs = 80e3;

int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

// The work of one launch, at the call's bounds.
struct Load {
  int64_t units = 0;  // Row tiles of all requests and KV heads.
  int64_t key_tiles = 0;
  double tile_bytes = 0;
  double partial_bytes = 0;  // Of one block.
  int64_t slots = 0;         // Blocks that run at once.
  double bytes_per_us = 0;

  double Microseconds(int64_t splits) const {
    const int64_t blocks = units * splits;
    const double bytes =
        static_cast<double>(CeilDiv(key_tiles, splits)) * tile_bytes;
    const auto wave = [&](int64_t running) {
      return running == 0
                 ? 0
                 : kWaveUs + bytes * std::max(static_cast<double>(running) /
                                                  bytes_per_us,
                                              1 / kBlockBytesPerUs);
    };
    const double merge = splits == 1
                             ? 0
                             : kMergeUs + static_cast<double>(splits) *
                                              partial_bytes / kMergeBytesPerUs;
    const int64_t full_waves = blocks / slots;
    return static_cast<double>(full_waves) * wave(slots) +
           wave(blocks % slots) + merge;
  }
};

int CheapestSplits(const Load& load, int64_t most) {
  int best = 1;
  for (int splits = 2; splits <= most; ++splits) {
    if (load.Microseconds(splits) < load.Microseconds(best)) best = splits;
  }
  return best;
}

}  // namespace

FlashGrid ChooseFlashGrid(const Call& call, const FlashConfig& config,
                          const GpuLimits& limits, const FlashTuning& tuning) {
  const attention::Params& p = call.params;
  const int64_t rows = int64_t{p.group} * call.max_queries;
  FlashGrid grid{.partial_rows = static_cast<int>(
                     std::min<int64_t>(rows, config.block_rows()))};
  if (rows == 0 || p.batch == 0) return grid;
  Schedule& schedule = grid.schedule;
  schedule.max_queries = call.max_queries;
  schedule.row_tiles = static_cast<int>(CeilDiv(rows, config.block_rows()));
  schedule.split_tiles = config.teams;
  const bool windowed =
      p.window > 0 && p.causal && p.kept_prefix.data == nullptr;
  const int64_t keys =
      windowed ? std::min<int64_t>(call.max_keys,
                                   int64_t{p.window} + grid.partial_rows)
               : call.max_keys;
  const int64_t slot_bytes = int64_t{grid.partial_rows} * config.state_bytes();
  const Load load{
      .units = int64_t{p.batch} * p.kv_heads * schedule.row_tiles,
      .key_tiles = CeilDiv(keys, config.tile_keys),
      .tile_bytes = static_cast<double>(config.tile_keys * config.key_bytes()),
      .partial_bytes = static_cast<double>(slot_bytes),
      .slots = int64_t{limits.multiprocessors} *
               std::clamp(limits.shared_per_multiprocessor /
                              (config.shared_bytes() + 1024),
                          1, 256 / config.threads() + 1),
      .bytes_per_us = limits.bytes_per_us};
  const int64_t most_blocks =
      std::min(kMaxFlashCounters, kMaxFlashPartialBytes / slot_bytes);
  const int64_t most_splits =
      std::min({most_blocks / load.units, load.key_tiles / schedule.split_tiles,
                int64_t{config.merge_states()}});
  schedule.splits =
      tuning.splits > 0
          ? static_cast<int>(std::clamp<int64_t>(most_splits, 1, tuning.splits))
          : CheapestSplits(load, most_splits);
  grid.blocks = load.units * schedule.splits;
  if (schedule.splits > 1) {
    grid.counters = grid.blocks;
    grid.partial_bytes = grid.blocks * slot_bytes;
  }
  return grid;
}

absl::Status LaunchFlash(const Gpu& gpu, const Kernel& kernel, const Call& call,
                         const FlashGrid& grid, const FlashScratch& scratch,
                         StreamHandle stream) {
  if (int64_t{call.params.group} * call.max_queries > INT32_MAX) {
    return OutOfRange(
        "{} queries in groups of {} heads are above the limit of {} rows",
        call.max_queries, call.params.group, INT32_MAX);
  }
  const FlashLaunch launch{.schedule = grid.schedule,
                           .step = scratch.step,
                           .partial_rows = grid.partial_rows,
                           .checked = call.params.query_starts.data != nullptr,
                           .partials = scratch.partials,
                           .counters = scratch.counters,
                           .fault = scratch.fault,
                           .params = call.params};
  return gpu.Launch(kernel, grid.blocks, launch, stream,
                    Ordering::kOverlapsPrevious);
}

}  // namespace graft::cuda
