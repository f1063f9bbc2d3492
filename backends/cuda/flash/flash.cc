#include "graft/backends/cuda/flash/flash.h"

#include <algorithm>

#include "graft/backends/cuda/flash/hopper.h"
#include "graft/backends/cuda/flash/survey.h"
#include "graft/ir/support/status.h"

namespace graft::cuda {
namespace {

using attention::Call;

// A prompt's last heads bring this many waves of blocks, if their keys and
// values fit this share of the L2 cache.
constexpr int64_t kLastWaves = 3;
constexpr double kLastHeadsShare = 0.65;
// No grid needs more than these.
constexpr int64_t kMaxFlashCounters = 8192;
constexpr int64_t kMaxFlashPartialBytes = int64_t{32} << 20;

// Of the cache lines that a key and its value take.
double FilledShare(const FlashConfig& config) {
  const auto pitch = [&](int width) {
    return RowPitch(width * static_cast<int>(SizeOf(config.cache_dtype)));
  };
  return static_cast<double>(config.key_bytes()) /
         (pitch(config.key_dim) + pitch(config.value_dim));
}

// The workspace holds the counters, then the partial states.
int64_t CounterBytes(const FlashGrid& grid) {
  return RoundUp(
      (1 + (grid.splits > 1 ? grid.blocks : 0)) * int64_t{sizeof(CounterWord)},
      256);
}

int64_t WorkspaceBytes(const FlashConfig& config, const FlashGrid& grid) {
  if (grid.splits == 1) return config.hopper() ? CounterBytes(grid) : 0;
  return CounterBytes(grid) +
         grid.blocks * grid.partial_rows * config.state_bytes();
}

// With memory for a survey, it makes one first.
absl::Status QueueDense(const Call& call, const FlashConfig& config,
                        const FlashGrid& grid, const LaunchSite& site,
                        std::span<std::byte> survey_memory) {
  if (int64_t{call.params.group} * call.max_queries > INT32_MAX) {
    return OutOfRange(
        "{} queries in groups of {} heads are above the limit of {} rows",
        call.max_queries, call.params.group, INT32_MAX);
  }
  FlashLaunch launch{
      .row_tiles = grid.row_tiles,
      .splits = grid.splits,
      .last_heads = grid.last_heads,
      .instruction = site.instruction,
      .partial_rows = grid.partial_rows,
      .merges_apart = grid.merges_apart,
      .partials = static_cast<float*>(
          grid.splits > 1 ? site.WorkspaceAt(CounterBytes(grid)) : nullptr),
      .counters = static_cast<CounterWord*>(
          grid.splits > 1 ? site.WorkspaceAt(sizeof(CounterWord)) : nullptr),
      .drawn = static_cast<CounterWord*>(site.workspace),
      .fault = site.fault,
      .params = call.params};
  if (!survey_memory.empty() && grid.blocks > 0) {
    GRAFT_ASSIGN_OR_RETURN(
        launch.plans, QueueSurvey(call, config, launch, site, survey_memory));
  }
  if (site.fused != nullptr) {
    GRAFT_RETURN_IF_ERROR(
        site.Launch(0, grid.blocks, AppendLaunch{launch, *site.fused}));
  } else if (grid.waits) {
    GRAFT_RETURN_IF_ERROR(
        site.gpu->Launch(site.kernels[0], grid.blocks, launch, site.stream));
  } else {
    GRAFT_RETURN_IF_ERROR(
        LaunchFlash(site, 0, config, call, launch, grid.blocks));
  }
  return grid.merges_apart ? site.Launch(1, grid.blocks, launch)
                           : absl::OkStatus();
}

}  // namespace

int LastHeads(const Heads& heads, int64_t slots, const DeviceInfo& gpu) {
  const double fitting = kLastHeadsShare * static_cast<double>(gpu.l2_bytes) /
                         std::max(heads.bytes, 1.0);
  const int64_t wanted = std::min({CeilDiv(kLastWaves * slots, heads.blocks),
                                   static_cast<int64_t>(fitting), heads.count});
  return static_cast<int>(std::max<int64_t>(wanted, 1));
}

FlashGrid ChooseFlashGrid(const Call& call, const FlashConfig& config,
                          const DeviceInfo& gpu, const FlashTuning& tuning) {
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
  const SplitWork load{
      .units = int64_t{p.batch} * p.kv_heads * grid.row_tiles,
      .unit_bytes = static_cast<double>(keys * config.key_bytes()),
      .slices = grid.partial_rows * CeilDiv(config.value_dim, 4),
      .threads = config.threads(),
      .slots = config.Slots(gpu),
      .filled = FilledShare(config),
      .computed_bytes_per_us = RowBytesPerUs(config.products) /
                               config.block_rows() *
                               (config.key_dim + config.value_dim) /
                               (config.head_dim + config.value_dim),
      // Live lengths may be too short to repay it. Blocks that deal for
      // themselves start on an idle GPU anyway.
      .may_wait = config.dealt_per_lane > 0 ||
                  (!config.prompt && !config.live_lengths)};
  const int64_t most_blocks = std::min(
      kMaxFlashCounters - 1,
      kMaxFlashPartialBytes / grid.partial_rows / config.state_bytes());
  const int64_t most_splits =
      std::min(most_blocks / load.units,
               CeilDiv(keys, int64_t{config.tile_keys} * config.teams));
  grid.splits =
      tuning.splits > 0
          ? static_cast<int>(std::clamp<int64_t>(most_splits, 1, tuning.splits))
          : CheapestSplits(load, gpu,
                           std::min<int64_t>(most_splits, tuning.most_splits),
                           tuning.merge)
                .splits;
  const SplitChoice choice = CostOfSplits(load, gpu, grid.splits, tuning.merge);
  grid.merges_apart = choice.merges_apart;
  grid.waits = choice.waits;
  grid.blocks = load.units * grid.splits;
  if (p.causal || config.program_hides || config.surveyed) {
    grid.last_heads =
        LastHeads({int64_t{p.batch} * p.kv_heads,
                   int64_t{grid.row_tiles} * grid.splits, load.unit_bytes},
                  load.slots, gpu);
  }
  return grid;
}

absl::Status LaunchFlash(const LaunchSite& site, size_t kernel,
                         const FlashConfig& config, const Call& call,
                         const FlashLaunch& launch, int64_t blocks) {
  return config.hopper()
             ? LaunchOnHopper(*site.gpu, site.kernels[kernel], config, call,
                              launch, blocks, site.stream)
             : site.Launch(kernel, blocks, launch);
}

Launches PlanDense(const Call& call, std::string_view kernel,
                   const DeviceInfo& gpu, const DenseOptions& options) {
  FlashTuning tuning = options.tuning;
  const FlashConfig config =
      ChooseFlashConfig(call, {.kernel = kernel, .tuning = tuning}, gpu);
  const FlashGrid grid = ChooseFlashGrid(call, config, gpu, tuning);
  Launches launches{
      .kernel = std::string(kernel),
      .layout = fmt::format("{}/{}{}{}", config.ToString(), grid.splits,
                            grid.merges_apart ? "+merge" : "",
                            grid.waits ? "+wait" : ""),
      .sources = {FlashSource(config, options.append_functions)},
      .workspace_bytes =
          options.serves_smaller
              ? kMaxFlashCounters * int64_t{sizeof(CounterWord)} +
                    kMaxFlashPartialBytes
              : WorkspaceBytes(config, grid)};
  // Smaller calls have only the kernels of this one.
  if (grid.merges_apart || (config.prompt && options.serves_smaller)) {
    launches.sources.push_back(MergeSource(config));
  } else {
    tuning.merge = MergePlace::kSameLaunch;
  }
  const int64_t survey_offset = RoundUp(launches.workspace_bytes, 256);
  const int64_t survey_bytes = config.surveyed ? SurveyBytes(call, config) : 0;
  if (config.surveyed) {
    launches.sources.push_back(SurveySource(config));
    launches.workspace_bytes = survey_offset + survey_bytes;
  }
  launches.queue = [=, varies = options.serves_smaller](
                       const KernelCall& bound, const LaunchSite& site) {
    const Call& own = bound.As<Call>();
    const DeviceInfo& info = site.gpu->info();
    std::span<std::byte> survey_memory;
    if (config.surveyed && RepaysSurvey(own, config.products, info))
      survey_memory = {static_cast<std::byte*>(site.WorkspaceAt(survey_offset)),
                       static_cast<size_t>(survey_bytes)};
    return QueueDense(
        own, config, varies ? ChooseFlashGrid(own, config, info, tuning) : grid,
        site, survey_memory);
  };
  return launches;
}

}  // namespace graft::cuda
