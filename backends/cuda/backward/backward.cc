#include "graft/backends/cuda/backward/backward.h"

#include <algorithm>

#include "graft/backends/catalog.h"
#include "graft/backends/cuda/backward/launch.h"
#include "graft/backends/cuda/flash/flash.h"
#include "graft/backends/cuda/flash/hopper.h"
#include "graft/ir/support/status.h"

namespace graft::cuda {
namespace {

using attention::BackwardCall;
using attention::Strided;

constexpr int64_t kCounterBytes = 256;
// Fewer queries than this take less time than the partial sums of a split.
constexpr int64_t kLeastSplitQueries = 512;
constexpr int kOutputBoxRows = 64;

bool TmaReads(const BackwardCall& call) {
  const attention::Call& forward = call.forward;
  const attention::Params& p = forward.params;
  const auto reads = [&](const Strided& tensor, int tokens, int width) {
    return tokens > 0 && CopyBytes(tensor, forward.dtype, width) == 16 &&
           std::min({tensor.batch, tensor.head, tensor.token}) >= 0 &&
           (tensor.token > 0 || tokens == 1);
  };
  return p.group > 0 && reads(p.query, p.queries, forward.head_dim) &&
         reads(p.key, p.keys, forward.head_dim) &&
         reads(p.value, p.keys, forward.value_dim) &&
         reads(p.output, p.queries, forward.value_dim) &&
         reads(call.output_gradient, p.queries, forward.value_dim);
}

Products ProductsFor(std::string_view kernel) {
  if (kernel == kBackwardGeneral) return Products::kCores;
  if (kernel == kBackwardTf32) return Products::kTf32;
  return kernel == kBackwardHopper ? Products::kWarpGroups
                                   : Products::kTensorCores;
}

// The queries that a tile of `keys` keys meets, at most, in each head.
int64_t QueriesMet(const attention::Params& p, int keys) {
  return p.causal && p.window > 0
             ? std::min<int64_t>(p.queries, int64_t{p.window} + keys)
             : p.queries;
}

// Few keys would leave multiprocessors idle, so their queries are split.
int ChooseSplits(const BackwardCall& call, const BackwardConfig& config,
                 const DeviceInfo& gpu) {
  const attention::Params& p = call.forward.params;
  const int rows = config.block.rows();
  const int64_t blocks = int64_t{p.batch} * p.kv_heads * CeilDiv(p.keys, rows);
  // Under a causal mask the average block is half as long as the longest.
  const int64_t wanted = config.Slots(gpu) * (p.causal ? 2 : 1);
  return static_cast<int>(std::max<int64_t>(
      1, std::min(wanted / std::max<int64_t>(blocks, 1),
                  QueriesMet(p, rows) * p.group / kLeastSplitQueries)));
}

// The least and the most that a visible key is ahead of its query's index.
std::pair<int, int> Band(const attention::Params& p) {
  const int64_t level = Position(p, FindRequest(p, 0), 0);
  const auto within = [&](int64_t ahead) {
    return static_cast<int>(std::clamp<int64_t>(ahead, -p.queries, p.keys));
  };
  return {p.window > 0 ? within(level - p.window + 1) : -p.queries,
          p.causal ? within(level) : p.keys};
}

int64_t OwnHeads(const BackwardLaunch& launch, Pass pass) {
  return int64_t{launch.kv_heads} * (pass == Pass::kKeys ? 1 : launch.group);
}

absl::Status DescribeInputs(const BackwardConfig& config,
                            BackwardHopperLaunch& launch) {
  const BackwardLaunch& p = launch.pass;
  const bool keys = config.pass == Pass::kKeys;
  const int64_t own_heads = OwnHeads(p, config.pass);
  const int64_t streamed_heads = int64_t{p.kv_heads} * (keys ? p.group : 1);
  bool described =
      keys ||
      DescribeTokens(p.output, {p.batch, own_heads, p.rows, config.widths[1]},
                     kOutputBoxRows, launch.output);
  for (size_t i = 0; i < config.widths.size(); ++i) {
    const int width = config.widths[i];
    described = described &&
                DescribeTokens(p.own[i], {p.batch, own_heads, p.rows, width},
                               config.block.rows(), launch.own[i]) &&
                DescribeTokens(p.streamed[i],
                               {p.batch, streamed_heads, p.columns, width},
                               config.block.tile, launch.streamed[i]);
  }
  return described ? absl::OkStatus()
                   : InvalidArgument(
                         "the driver refuses the strides of an input; {} takes "
                         "any",
                         kBackwardMma);
}

absl::Status LaunchPass(const Gpu& gpu, const Kernel& kernel,
                        const BackwardConfig& config,
                        const BackwardLaunch& launch, CounterWord* counter,
                        StreamHandle stream) {
  const int64_t blocks = launch.batch * OwnHeads(launch, config.pass) *
                         launch.row_tiles * launch.splits;
  // That also reports too many blocks.
  if (!config.hopper() || blocks == 0 || blocks > INT32_MAX)
    return gpu.Launch(kernel, blocks, launch, stream,
                      Ordering::kOverlapsPrevious);
  const Gpu::Scope scope(gpu);
  BackwardHopperLaunch own{.tickets = static_cast<unsigned>(blocks),
                           .drawn = counter,
                           .pass = launch};
  GRAFT_RETURN_IF_ERROR(DescribeInputs(config, own));
  return gpu.Launch(kernel, std::min(blocks, config.Slots(gpu.info())), own,
                    stream, Ordering::kOverlapsPrevious);
}

// The blocks of both passes. The workspace holds Hopper's counter, the
// summaries, then the partials.
class BackwardLayout {
 public:
  BackwardLayout(const BackwardCall& call, Products products,
                 const DeviceInfo& gpu, const BackwardTuning& tuning);

  const BackwardConfig& config(Pass pass) const {
    return configs_[static_cast<size_t>(pass)];
  }
  int64_t workspace_bytes() const {
    return kCounterBytes + summary_bytes_ + partial_bytes_;
  }

  absl::Status Queue(const BackwardCall& call, const LaunchSite& site) const;

 private:
  BackwardLaunch Describe(const BackwardCall& call, Pass pass,
                          const DeviceInfo& gpu, void* workspace) const;

  std::array<BackwardConfig, 2> configs_;
  int splits_ = 1;
  int summary_pitch_ = 0;
  int64_t summary_bytes_ = 0;
  int64_t partial_bytes_ = 0;
};

BackwardLayout::BackwardLayout(const BackwardCall& call, Products products,
                               const DeviceInfo& gpu,
                               const BackwardTuning& tuning) {
  for (const Pass pass : {Pass::kQueries, Pass::kKeys}) {
    const auto i = static_cast<size_t>(pass);
    configs_[i] = ChooseBackwardConfig(call, pass, products, gpu, tuning[i]);
  }
  const attention::Params& p = call.forward.params;
  const BackwardConfig& keys = config(Pass::kKeys);
  splits_ = ChooseSplits(call, keys, gpu);
  summary_pitch_ = static_cast<int>(CeilDiv(p.queries, keys.block.tile) *
                                    keys.block.tile / Summaries::kQueries);
  summary_bytes_ =
      p.batch * call.heads() * summary_pitch_ * int64_t{sizeof(Summaries)};
  if (splits_ > 1) {
    partial_bytes_ = int64_t{sizeof(float)} * splits_ * p.batch * p.kv_heads *
                     p.keys * (keys.widths[0] + keys.widths[1]);
  }
}

BackwardLaunch BackwardLayout::Describe(const BackwardCall& call, Pass pass,
                                        const DeviceInfo& gpu,
                                        void* workspace) const {
  const attention::Params& p = call.forward.params;
  const BackwardConfig& own = config(pass);
  const bool keys = pass == Pass::kKeys;
  const PassTensors t = TensorsOf(call, pass);
  const auto [least, most] = Band(p);
  std::byte* summaries = static_cast<std::byte*>(workspace) + kCounterBytes;
  BackwardLaunch launch{
      .own = {t.own[0], t.own[1]},
      .streamed = {t.streamed[0], t.streamed[1]},
      .gradients = {t.gradients[0], t.gradients[1]},
      .output = p.output,
      .batch = p.batch,
      .kv_heads = p.kv_heads,
      .group = p.group,
      .head_step = p.head_step,
      .group_step = p.group_step,
      .rows = keys ? p.keys : p.queries,
      .columns = keys ? p.queries : p.keys,
      .least = keys ? -most : least,
      .most = keys ? -least : most,
      .scale = p.scale,
      .softcap = p.softcap,
      .splits = keys ? splits_ : 1,
      .summary_pitch = summary_pitch_,
      .summaries = reinterpret_cast<Summaries*>(summaries),
      .partials = reinterpret_cast<float*>(summaries + summary_bytes_),
      .bias = p.bias,
      .mask = p.mask};
  // Keys that no head reads meet no query.
  if (p.group == 0) launch.columns = 0;
  launch.row_tiles = static_cast<int>(CeilDiv(launch.rows, own.block.rows()));
  if (p.causal && launch.row_tiles > 0) {
    // A group's heads stream the same keys, and its keys all its queries.
    const double bytes = (own.Pitch(0) + own.Pitch(1)) *
                         static_cast<double>(launch.columns) *
                         (keys ? p.group : 1.0 / std::max(p.group, 1));
    launch.last_heads =
        LastHeads({p.batch * OwnHeads(launch, pass),
                   int64_t{launch.row_tiles} * launch.splits, bytes},
                  own.Slots(gpu), gpu);
  }
  return launch;
}

absl::Status BackwardLayout::Queue(const BackwardCall& call,
                                   const LaunchSite& site) const {
  BackwardLaunch launch;
  for (const Pass pass : {Pass::kQueries, Pass::kKeys}) {
    launch = Describe(call, pass, site.gpu->info(), site.workspace);
    GRAFT_RETURN_IF_ERROR(LaunchPass(
        *site.gpu, site.kernels[static_cast<size_t>(pass)], config(pass),
        launch, static_cast<CounterWord*>(site.workspace), site.stream));
  }
  if (splits_ == 1) return absl::OkStatus();
  const int64_t keys = int64_t{launch.batch} * launch.kv_heads * launch.rows;
  return site.Launch(2, CeilDiv(keys, kSumSplitsThreads / 32), launch);
}

std::string BlockText(const BackwardBlock& block) {
  return fmt::format("w{}r{}t{}s{}o{}", block.warps, block.warp_rows,
                     block.tile, block.stages, block.own_stages);
}

}  // namespace

absl::StatusOr<Launches> PlanBackward(const BackwardCall& call,
                                      std::string_view kernel,
                                      const DeviceInfo& gpu,
                                      const BackwardTuning& tuning) {
  if (kernel == kBackwardHopper && !TmaReads(call))
    return Refusal("TMA needs distinct rows that are aligned to 16 bytes");
  const BackwardLayout layout(call, ProductsFor(kernel), gpu, tuning);
  const BackwardConfig& queries = layout.config(Pass::kQueries);
  const BackwardConfig& keys = layout.config(Pass::kKeys);
  return Launches{
      std::string(kernel),
      BlockText(queries.block) + "+" + BlockText(keys.block),
      {BackwardSource(queries), BackwardSource(keys), SumSplitsSource(keys)},
      layout.workspace_bytes(),
      [layout](const KernelCall& bound, const LaunchSite& site) {
        return layout.Queue(bound.As<BackwardCall>(), site);
      }};
}

}  // namespace graft::cuda
