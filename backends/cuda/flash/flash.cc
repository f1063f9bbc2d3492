#include "graft/backends/cuda/flash/flash.h"

#include <algorithm>
#include <cmath>

#include "graft/backends/cuda/flash/hopper.h"

namespace graft::cuda {
namespace {

using attention::Call;

// Fitted to sweeps by bench/tune_decode on an H100.
constexpr double kBandwidthShare = 0.95;
constexpr double kBlockBytesPerUs = 50e3;
// Rows times bytes, where arithmetic is the limit, for each kind of Products.
constexpr std::array kRowBytesPerUs = {0.2e6, 2.1e6, 0.5e6, 4.6e6};
// A prompt's last heads bring this many waves of blocks, if their keys and
// values fit this share of the L2 cache.
constexpr int64_t kLastWaves = 3;
constexpr double kLastHeadsShare = 0.65;
// How sharply a wave turns from the blocks' limit to the memory's.
constexpr double kSharpness = 48;
constexpr double kUnevenPairs = 0.45;
constexpr double kWaveUs = 1.5;
constexpr double kArrivalUs = 0.7;
constexpr double kMergeRoundUs = 0.5;
constexpr double kMergeStateUs = 0.02;
// Above the 0.8 measured: the launch also costs when live lengths need no
// split.
constexpr double kMergeLaunchUs = 1.2;

// The bytes a microsecond that one block gets through. Rows that fill their
// lines only in part take as long as full ones, and many rows are bound by
// arithmetic.
double BlockRate(const FlashConfig& config) {
  const auto pitch = [&](int width) {
    return RowPitch(width * static_cast<int>(SizeOf(config.cache_dtype)));
  };
  const double filled = static_cast<double>(config.key_bytes()) /
                        (pitch(config.head_dim) + pitch(config.value_dim));
  return std::min(kBlockBytesPerUs * filled,
                  kRowBytesPerUs[static_cast<size_t>(config.products)] /
                      config.block_rows());
}

// The work of one launch, at the call's bounds.
struct Load {
  int64_t units = 0;  // Row tiles of all requests and KV heads.
  double unit_bytes = 0;
  int64_t slices = 0;  // Of four channels, in a unit's outputs.
  int64_t threads = 0;
  int64_t slots = 0;
  double multiprocessors = 0;
  double block_bytes_per_us = 0;
  double bytes_per_us = 0;

  double MergeMicroseconds(int splits, bool apart) const {
    if (splits == 1) return 0;
    const int lanes = apart ? MergeLanes(splits) : 1;
    const int64_t states = CeilDiv(splits, lanes);
    const double round =
        kMergeRoundUs * static_cast<double>(CeilDiv(states, kMergeBatch)) +
        kMergeStateUs * static_cast<double>(states);
    const int64_t rounds =
        CeilDiv(slices * lanes, threads * (apart ? splits : 1));
    return (apart ? kMergeLaunchUs : kArrivalUs) +
           static_cast<double>(rounds) * round;
  }

  // `launches` is that of FlashTuning. With several waves, merges within the
  // launch hide behind other blocks' work.
  bool MergesApart(int splits, int launches) const {
    if (splits == 1 || launches > 0) return splits > 1 && launches == 2;
    return units * splits <= slots &&
           MergeMicroseconds(splits, true) < MergeMicroseconds(splits, false);
  }

  double Microseconds(int splits, int launches) const {
    const auto wave = [&](int64_t running) {
      if (running == 0) return 0.0;
      const double demand =
          static_cast<double>(running) * block_bytes_per_us / bytes_per_us;
      // Multiprocessors come in pairs that share a path to memory. With some
      // pairs running two blocks and others one, the former finish late.
      const double single =
          std::max(2 - 2 * static_cast<double>(running) / multiprocessors, 0.0);
      const double uneven = single < 1 ? 1 + kUnevenPairs * single * single : 1;
      const double slowdown =
          uneven * std::pow(1 + std::pow(demand, kSharpness), 1 / kSharpness);
      return kWaveUs + unit_bytes / static_cast<double>(splits) /
                           block_bytes_per_us * slowdown;
    };
    const int64_t full_waves = units * splits / slots;
    return static_cast<double>(full_waves) * wave(slots) +
           wave(units * splits % slots) +
           MergeMicroseconds(splits, MergesApart(splits, launches));
  }
};

int CheapestSplits(const Load& load, int64_t most, int launches) {
  int best = 1;
  double least = load.Microseconds(best, launches);
  for (int splits = 2; splits <= std::min(most, load.slots); ++splits) {
    if (const double time = load.Microseconds(splits, launches); time < least) {
      best = splits;
      least = time;
    }
  }
  return best;
}

}  // namespace

int LastHeads(const Heads& heads, int64_t slots, const GpuLimits& limits) {
  const double fitting = kLastHeadsShare *
                         static_cast<double>(limits.l2_bytes) /
                         std::max(heads.bytes, 1.0);
  const int64_t wanted = std::min({CeilDiv(kLastWaves * slots, heads.blocks),
                                   static_cast<int64_t>(fitting), heads.count});
  return static_cast<int>(std::max<int64_t>(wanted, 1));
}

FlashGrid ChooseFlashGrid(const Call& call, const FlashConfig& config,
                          const GpuLimits& limits, const FlashTuning& tuning) {
  const attention::Params& p = call.params;
  const int64_t rows = int64_t{p.group} * call.max_queries;
  FlashGrid grid{.partial_rows = static_cast<int>(
                     std::min<int64_t>(rows, config.block_rows()))};
  if (rows == 0 || p.batch == 0 || p.kv_heads == 0) return grid;
  grid.row_tiles = static_cast<int>(CeilDiv(rows, config.block_rows()));
  const int64_t keys =
      p.window > 0 && p.causal
          ? std::min<int64_t>(call.max_keys,
                              int64_t{p.window} + grid.partial_rows)
          : call.max_keys;
  const Load load{
      .units = int64_t{p.batch} * p.kv_heads * grid.row_tiles,
      .unit_bytes = static_cast<double>(keys * config.key_bytes()),
      .slices = grid.partial_rows * CeilDiv(config.value_dim, 4),
      .threads = config.threads(),
      .slots = config.Slots(limits),
      .multiprocessors = static_cast<double>(limits.multiprocessors),
      .block_bytes_per_us = BlockRate(config),
      .bytes_per_us = kBandwidthShare * limits.bytes_per_us};
  const int64_t most_blocks = std::min(
      kMaxFlashCounters - 1,
      kMaxFlashPartialBytes / grid.partial_rows / config.state_bytes());
  const int64_t most_splits =
      std::min(most_blocks / load.units,
               CeilDiv(keys, int64_t{config.tile_keys} * config.teams));
  // A prompt's splits cost more to store than a second launch can win back, so
  // that launch earns it no further splits.
  const int launches =
      config.prompt && tuning.launches == 0 ? 1 : tuning.launches;
  grid.splits =
      tuning.splits > 0
          ? static_cast<int>(std::clamp<int64_t>(most_splits, 1, tuning.splits))
          : CheapestSplits(load, most_splits, launches);
  grid.merges_apart = load.MergesApart(grid.splits, tuning.launches);
  grid.blocks = load.units * grid.splits;
  if (p.causal || !config.hidden_tile.empty()) {
    grid.last_heads =
        LastHeads({int64_t{p.batch} * p.kv_heads,
                   int64_t{grid.row_tiles} * grid.splits, load.unit_bytes},
                  load.slots, limits);
  }
  return grid;
}

absl::Status LaunchFlash(const Gpu& gpu, const Kernel& kernel,
                         const FlashConfig& config, const Call& call,
                         const FlashLaunch& launch, int64_t blocks,
                         StreamHandle stream) {
  return config.hopper()
             ? LaunchOnHopper(gpu, kernel, config, call, launch, blocks, stream)
             : gpu.Launch(kernel, blocks, launch, stream,
                          Ordering::kOverlapsPrevious);
}

}  // namespace graft::cuda
