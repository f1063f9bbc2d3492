#include "graft/backends/cuda/recurrence/recurrence.h"

#include <algorithm>
#include <bit>

#include "graft/backends/catalog.h"
#include "graft/backends/cuda/codegen/kernel_text.h"
#include "graft/backends/cuda/recurrence/launch.h"
#include "graft/ir/support/status.h"

namespace graft::cuda {
namespace {

using attention::RecurrentCall;
using attention::RecurrentParams;

constexpr int kMostStagedTokens = 8;
// The channels of one warp of the scan.
constexpr int kScanChannels = 16;
constexpr int kLoadingWarps = 4;  // Of the scan, beside those.

int64_t HeadsOf(const RecurrentParams& p) { return int64_t{p.batch} * p.heads; }

ConfigText RecurrenceConfig(const RecurrentCall& call, int64_t features) {
  const RecurrentParams& p = call.params;
  ConfigText config;
  config.AddTypes({{"Element", call.dtype}});
  config.AddIntegers({{"HeadDim", p.head_dim},
                      {"ValueDim", p.value_dim},
                      {"Features", features},
                      {"DecayFormat", p.decay.format},
                      {"BetaFormat", p.beta.format}});
  config.AddFlags({{"Decays", p.decay.present()},
                   {"ByChannel", p.decays_by_channel()},
                   {"Erases", p.beta.present()},
                   {"Carried", p.state.data != nullptr}});
  return config;
}

// The most warps in a block, from `most` down to `least`, that leave blocks for
// nine multiprocessors in ten.
int WarpsToFill(const RecurrentParams& p, int warp_channels, int least,
                int most, const DeviceInfo& gpu) {
  const int64_t all = CeilDiv(p.value_dim, warp_channels);
  int warps = std::min(static_cast<int>(std::bit_ceil<uint64_t>(all)), most);
  while (warps > least && 10 * HeadsOf(p) * CeilDiv(all, warps) <
                              9 * int64_t{gpu.multiprocessors})
    warps /= 2;
  return warps;
}

}  // namespace

absl::StatusOr<Launches> PlanTokens(const RecurrentCall& call,
                                    const DeviceInfo& gpu,
                                    const RecurrenceOptions& options) {
  const RecurrentParams& p = call.params;
  const bool fused = !options.functions.empty();
  // A thread has up to 64 elements of the state, or half as many where that
  // gives a fused token's few blocks a team for each operand.
  const bool spreads = fused && HeadsOf(p) <= gpu.multiprocessors &&
                       p.head_dim >= 64 && p.value_dim <= 128;
  const int row_lanes = p.head_dim > 128 || spreads ? 16 : 8;
  const int warp_channels = 128 / row_lanes;
  const int warps =
      fused ? static_cast<int>(RoundUp(CeilDiv(p.value_dim, warp_channels),
                                       kTokenTeamThreads / 32))
            : WarpsToFill(p, warp_channels, 2, 4, gpu);
  const int channels = warps * warp_channels;
  attention::Strided turned = p.state;
  std::swap(turned.token, turned.channel);
  ConfigText config =
      RecurrenceConfig(call, RoundUp(p.head_dim, 4 * int64_t{row_lanes}));
  config.AddIntegers({{"RowLanes", row_lanes},
                      {"Channels", channels},
                      {"Threads", 32 * warps},
                      {"Staged", p.tokens > 1 ? kMostStagedTokens : 1}});
  // Of a larger state, the first blocks are but a small part.
  const bool fits_cache =
      HeadsOf(p) * p.head_dim * p.value_dim < gpu.l2_bytes / 16;
  config.AddFlags(
      {{"RunsAlongRows", CopyBytes(p.state, DType::kF32, p.value_dim) == 16},
       {"RunsAlongColumns", CopyBytes(turned, DType::kF32, p.head_dim) == 16},
       {"Prefetches", fits_cache}});
  config.AddFunction(options.functions);
  const Entry entry{
      fused ? "recurrence/fused" : "recurrence/tokens",
      fused ? "RecurFused<Config>" : "RecurByTokens<Config>", "TokenLaunch",
      32 * warps,
      std::max((spreads && p.head_dim <= 128 ? 32 : 16) / warps, 1)};
  return Launches{
      .kernel = std::string(kRecurrenceTokens),
      .layout = fmt::format("w{}", warps),
      .sources = {EntrySource(entry, config)},
      .queue = [channels](const KernelCall& bound, const LaunchSite& site) {
        const RecurrentParams& p = bound.As<RecurrentCall>().params;
        return site.Launch(
            0, p.tokens == 0 ? 0 : HeadsOf(p) * CeilDiv(p.value_dim, channels),
            TokenLaunch{
                p, site.fused != nullptr ? *site.fused : InstructionParams{}});
      }};
}

absl::StatusOr<Launches> PlanChunks(const RecurrentCall& call,
                                    const DeviceInfo& gpu) {
  const RecurrentParams& p = call.params;
  for (const attention::Strided* rows :
       {&p.query, &p.key, &p.value, &p.output}) {
    if (CopyBytes(*rows, call.dtype, 0) != 16)
      return Refusal("its rows are not contiguous and aligned to 16 bytes");
  }
  const ChunkRecord record{static_cast<int>(RoundUp(p.head_dim, 32)),
                           p.beta.present(), p.decays_by_channel()};
  const int warps = WarpsToFill(p, kScanChannels, 2, 8, gpu);
  const int channels = warps * kScanChannels;
  const bool crowded =
      HeadsOf(p) * CeilDiv(p.value_dim, channels) > gpu.multiprocessors;
  const int stage_bytes =
      kRecurrenceChunk * (record.tiles() * RowPitch(2 * record.features) +
                          RowPitch(2 * channels)) +
      record.summary_bytes();
  const int stages =
      std::clamp(gpu.shared_per_block / stage_bytes, 2, crowded ? 3 : 4);
  if (stages * stage_bytes > gpu.shared_per_block) {
    return Refusal(fmt::format(
        "a block needs {} bytes of shared memory, but {} gives {}",
        stages * stage_bytes, gpu.ToString(), gpu.shared_per_block));
  }
  ConfigText config = RecurrenceConfig(call, record.features);
  const KernelSource recorder =
      EntrySource({"recurrence/records", "RecordChunks<Config>", "ChunkLaunch",
                   32 * kRecordWarps, record.by_channel ? 2 : 4},
                  config);
  const int threads = 32 * (warps + kLoadingWarps);
  config.AddIntegers({{"Channels", channels},
                      {"Threads", threads},
                      {"Stages", stages},
                      {"StageBytes", stage_bytes}});
  const int resident = crowded && record.features <= 128
                           ? std::clamp(512 / threads, 1,
                                        gpu.BlocksSharing(stages * stage_bytes))
                           : 1;
  return Launches{
      std::string(kRecurrenceChunked),
      fmt::format("w{}s{}", warps, stages),
      {recorder,
       EntrySource({"recurrence/scan", "ScanChunks<Config>", "ChunkLaunch",
                    threads, resident, stages * stage_bytes},
                   config)},
      HeadsOf(p) * CeilDiv(p.tokens, kRecurrenceChunk) * record.bytes(),
      [channels](const KernelCall& bound, const LaunchSite& site) {
        const RecurrentParams& p = bound.As<RecurrentCall>().params;
        const ChunkLaunch launch{
            p, static_cast<char*>(site.workspace),
            static_cast<int>(CeilDiv(p.tokens, kRecurrenceChunk))};
        if (p.tokens == 0) return absl::OkStatus();
        GRAFT_RETURN_IF_ERROR(site.Launch(
            0, CeilDiv(HeadsOf(p) * launch.chunks, kRecordWarps), launch));
        return site.Launch(1, HeadsOf(p) * CeilDiv(p.value_dim, channels),
                           launch);
      }};
}

}  // namespace graft::cuda
