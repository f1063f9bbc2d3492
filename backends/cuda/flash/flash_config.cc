#include "graft/backends/cuda/flash/flash_config.h"

#include <algorithm>
#include <bit>
#include <limits>

#include "graft/backends/catalog.h"
#include "graft/backends/cuda/codegen/kernel_text.h"
#include "graft/backends/cuda/codegen/score_codegen.h"
#include "graft/backends/cuda/flash/hopper.h"
#include "graft/backends/cuda/flash/launch.h"
#include "graft/backends/cuda/flash/survey.h"
#include "graft/ir/support/status.h"

namespace graft::cuda {
namespace {

using attention::Call;

// These were chosen from sweeps by bench/tune_decode on an H100.
constexpr int kWarps = 8;
constexpr int kPromptWarps = 4;
// Keys and values that a block requests at a time; it has two such stages.
constexpr int kStageBytes = 64 << 10;

Products ProductsOf(std::string_view kernel) {
  if (kernel == kFlashGeneral) return Products::kCores;
  if (kernel == kFlashTf32) return Products::kTf32;
  return kernel == kFlashHopper ? Products::kWarpGroups
                                : Products::kTensorCores;
}

void DescribeScores(const Call& call, FlashConfig& config) {
  const attention::Params& p = call.params;
  config.window = p.window > 0;
  config.sinks = p.sinks.data != nullptr || p.zero_sink;
  config.bias = p.bias.data != nullptr;
  config.mask = p.mask.data != nullptr;
  config.listed = p.list.present();
  config.key_mask =
      config.listed || (config.mask && p.mask.head == 0 && p.mask.token == 0);
  config.alibi = p.alibi.data != nullptr;
  config.softcap = p.softcap > 0;
  config.fast_tanh = TakesFastTanh(call);
  config.program = ScoreProgramSource(call);
  config.program_hides =
      std::ranges::any_of(call.program, [](const ScoreTerm& term) {
        return term.kind == TermKind::kConstant &&
               term.value == -std::numeric_limits<double>::infinity();
      });
  if (config.program_hides || config.surveyed)
    config.bounds = BoundsSource(call);
  // After a survey, few tiles read the sides that vary along one axis.
  config.wide_sides =
      config.bias || (config.mask && !config.key_mask) ||
      std::ranges::any_of(call.program, [&](const ScoreTerm& term) {
        if (term.kind != TermKind::kSide) return false;
        const attention::Strided& at = p.sides[term.side].at;
        return !term.of.empty() ||
               (at.channel != 0 &&
                (!config.surveyed || at.head != 0 || at.token != 0));
      });
  config.folds_scale =
      config.finishes_rows() && CanFoldScale(p) && !config.alibi &&
      !config.bias && call.program.empty() &&
      (!config.mask || p.mask_fill == -std::numeric_limits<float>::infinity());
}

FlashConfig DescribeFeatures(const Call& call, const FlashOptions& options,
                             const DeviceInfo& gpu) {
  const attention::Params& p = call.params;
  FlashConfig config{
      .dtype = call.dtype,
      .cache_dtype = call.cache_dtype,
      .bias_dtype = call.bias_dtype,
      .head_dim = call.head_dim,
      .value_dim = call.value_dim,
      .key_dim = call.key_dim(),
      .products = ProductsOf(options.kernel),
      .prompt = options.kernel == kFlashGeneral
                    ? call.max_queries > kMaxDecodeQueries
                    : options.kernel != kFlashDecode,
      .query_copy_bytes = CopyBytes(p.query, call.dtype, call.head_dim),
      .cache_copy_bytes =
          std::min(call.key_dim() == 0
                       ? 16
                       : CopyBytes(p.key, call.cache_dtype, call.key_dim()),
                   CopyBytes(p.value, call.cache_dtype, call.value_dim)),
      .output_copy_bytes = CopyBytes(p.output, call.dtype, call.value_dim),
      .page_size = p.page_size,
      .dealt_per_lane =
          options.deals
              ? static_cast<int>(std::bit_ceil<uint64_t>(CeilDiv(p.batch, 32)))
              : 0,
      .follows = options.deals && options.follows,
      .packed = p.query_starts.data != nullptr,
      .live_lengths =
          p.query_starts.data != nullptr || p.key_length.data != nullptr,
      .one_query = call.max_queries <= 1,
      .log_sum_exp = p.log_sum_exp.data != nullptr,
      .rotary = p.preparation.cos.data != nullptr,
      .append = options.append,
      .mean_of_empty_rows = p.averages_empty_rows};
  if (call.value_dim > kMaxHeadDim ||
      (config.hopper() && (p.latent || call.head_dim > kMaxHeadDim)))
    config.channel_warps = 2;
  config.surveyed = config.prompt && !config.packed &&
                    RepaysSurvey(call, config.products, gpu);
  DescribeScores(call, config);
  return config;
}

// One team. The more rows a warp has, the more products each read of shared
// memory feeds; registers and the number of blocks limit that.
void ChoosePromptBlock(const Call& call, const FlashTuning& tuning,
                       const DeviceInfo& gpu, FlashConfig& config) {
  const attention::Params& p = call.params;
  const bool wide = std::max(config.head_dim, config.value_dim) > 128;
  const bool sides =
      config.wide_sides || (!call.program.empty() && !config.surveyed);
  const bool many_rows =
      call.batch_invariant || call.total_queries * p.group * p.kv_heads >=
                                  int64_t{128} * gpu.multiprocessors;
  // More outputs for 32 rows spill on all but sm_90.
  const bool roomy =
      !wide && !sides && (config.value_dim <= 64 || gpu.sm == 90);
  config.warp_rows = config.finishes_rows() && many_rows && roomy ? 32 : 16;
  config.row_warps = wide && many_rows && config.channel_warps == 1
                         ? 2 * kPromptWarps
                         : kPromptWarps;
  config.tile_keys = config.products == Products::kTf32 || config.listed ||
                             config.channel_warps > 1 ||
                             config.page_size % 64 != 0 || (wide && sides)
                         ? 32
                         : 64;
  config.stages = 2;
  if (tuning.warp_rows > 0) config.warp_rows = tuning.warp_rows;
  if (tuning.warps > 0) config.row_warps = tuning.warps;
}

int ChooseTileKeys(const FlashConfig& config, int stage_bytes) {
  if (!config.tensor_cores()) return 16;
  // Scores share the registers with queries and outputs.
  const bool crowded = config.head_dim + config.value_dim > 256;
  const int most =
      config.page_size % 64 != 0 || config.listed || crowded ? 32 : 64;
  const auto wanted =
      static_cast<unsigned>(stage_bytes / config.teams / config.key_bytes());
  return std::clamp(static_cast<int>(std::bit_floor(wanted)), 16, most);
}

// Whether small blocks should fit more heads than multiprocessors into one
// wave. That needs a launch which starts on an idle GPU.
bool DoublesUp(const Call& call, const DeviceInfo& gpu,
               const FlashConfig& config) {
  // On longer caches, what the fuller multiprocessors lose outweighs the merge
  // of splits. Measured on an H200.
  constexpr int64_t kShortHeadBytes = 2 << 20;
  const attention::Params& p = call.params;
  const double share =
      static_cast<double>(p.batch) * p.kv_heads / gpu.multiprocessors;
  if (call.batch_invariant || !config.tensor_cores() ||
      int64_t{p.group} * call.max_queries > 8 || share <= 1)
    return false;
  if (config.live_lengths) return config.dealt_per_lane > 0 && share <= 3;
  return share <=
         (int64_t{call.max_keys} * config.key_bytes() <= kShortHeadBytes
              ? 1.5
              : 1.25);
}

// One large block on each multiprocessor streams fastest. When blocks come in
// several waves, two of half the size hide each other's start and finish.
void ChooseBlock(const Call& call, const DeviceInfo& gpu, FlashConfig& config) {
  const attention::Params& p = call.params;
  const int64_t rows = int64_t{p.group} * call.max_queries;
  const bool prompt = config.prompt;
  const bool doubles_up = DoublesUp(call, gpu, config);
  const bool waves =
      !call.batch_invariant && !doubles_up &&
      int64_t{p.batch} * p.kv_heads > int64_t{2} * gpu.multiprocessors;
  // Few queries fill one block if they can, so that keys are read once.
  const int64_t most_row_warps = prompt || !config.tensor_cores()
                                     ? kPromptWarps
                                     : kWarps / config.channel_warps;
  // On ordinary cores, 16 rows of wide outputs would spill.
  config.warp_rows =
      rows <= 8 || (!config.tensor_cores() && config.value_dim > 128) ? 8 : 16;
  config.row_warps =
      static_cast<int>(std::bit_ceil(static_cast<uint64_t>(std::clamp<int64_t>(
          CeilDiv(rows, config.warp_rows), 1, most_row_warps))));
  const int stage_bytes =
      prompt || waves || doubles_up ? kStageBytes / 2 : kStageBytes;
  // Fewer warps on larger tiles leave less to merge. That pays with 16 rows,
  // and when their threads still cover the outputs, four each, in one round.
  // Tiles that span two pages pay only in blocks that have a whole request.
  const bool whole_requests =
      config.dealt_per_lane > 0 &&
      5 * int64_t{p.batch} * p.kv_heads > 3 * int64_t{gpu.multiprocessors};
  const bool one_round =
      rows * config.value_dim <= int64_t{4} * 32 * kWarps / 2 &&
      config.key_bytes() >= 512 && !config.append &&
      config.page_size % (whole_requests ? 16 : 32) == 0;
  const bool few_warps = prompt || waves || doubles_up ||
                         (config.tensor_cores() && config.team_warps() == 1 &&
                          (config.warp_rows == 16 || one_round));
  // To the nearest, for widths such as 576.
  const int fitting =
      (stage_bytes / (8 * config.key_bytes()) + config.channel_warps - 1) / 2;
  config.teams =
      std::max(std::min((few_warps ? kWarps / 2 : kWarps) / config.team_warps(),
                        fitting),
               1);
  config.tile_keys = ChooseTileKeys(config, stage_bytes);
  const int three_stages =
      3 * config.teams * config.tile_keys * config.key_bytes();
  config.stages =
      (waves && call.max_keys > 256) || three_stages <= 3 * stage_bytes / 2 ? 3
                                                                            : 2;
}

// Gives up what matters least until a block fits in `budget` bytes.
void Shrink(FlashConfig& config, int budget) {
  while (config.shared_bytes() > budget) {
    if (config.stages > 2) {
      --config.stages;
    } else if (config.tile_keys > 16) {
      config.tile_keys /= 2;
    } else if (config.teams > 1) {
      --config.teams;
    } else if (config.stages > 1) {
      config.stages = 1;
    } else if (config.row_warps > 1) {
      config.row_warps /= 2;
    } else {
      return;
    }
  }
}

ConfigText Text(const FlashConfig& c) {
  ConfigText text;
  // An 8-bit cache widens exactly, and cheaply, to f16.
  const DType operand =
      c.scaled_cache() && IsHalf(c.dtype) ? DType::kF16 : c.dtype;
  text.AddTypes({{"Element", c.dtype},
                 {"Cache", c.cache_dtype},
                 {"Operand", operand},
                 {"Bias", c.bias_dtype}});
  text.AddIntegers({{"HeadDim", c.head_dim},
                    {"ValueDim", c.value_dim},
                    {"PaddedHeadDim", c.Padded(c.head_dim)},
                    {"PaddedValueDim", c.padded_values()},
                    {"KeyDim", c.key_dim},
                    {"PaddedKeyDim", c.Padded(c.key_dim)},
                    {"WarpRows", c.warp_rows},
                    {"RowWarps", c.row_warps},
                    {"ChannelWarps", c.channel_warps},
                    {"TeamWarps", c.team_warps()},
                    {"Teams", c.teams},
                    {"Threads", c.threads()},
                    {"BlockRows", c.block_rows()},
                    {"TileKeys", c.tile_keys},
                    {"Stages", c.stages},
                    {"QueryCopyBytes", c.query_copy_bytes},
                    {"CacheCopyBytes", c.cache_copy_bytes},
                    {"OutputCopyBytes", c.output_copy_bytes},
                    {"PageSize", c.page_size},
                    {"DealtPerLane", c.dealt_per_lane},
                    {"Plans", c.plans()},
                    {"SharedBytes", c.shared_bytes()}});
  text.AddFlags({{"Hopper", c.hopper()},
                 {"Prompt", c.prompt},
                 {"FinishesRows", c.finishes_rows()},
                 {"Packed", c.packed},
                 {"Follows", c.follows},
                 {"LiveLengths", c.live_lengths},
                 {"OneQuery", c.one_query},
                 {"ReadsOnce", c.reads_once},
                 {"LogSumExp", c.log_sum_exp},
                 {"Window", c.window},
                 {"Sinks", c.sinks},
                 {"Bias", c.bias},
                 {"Mask", c.mask},
                 {"Listed", c.listed},
                 {"KeyMask", c.key_mask},
                 {"Alibi", c.alibi},
                 {"Softcap", c.softcap},
                 {"FastTanh", c.fast_tanh},
                 {"FoldsScale", c.folds_scale},
                 {"Program", !c.program.empty()},
                 {"ProgramHides", c.program_hides},
                 {"Surveyed", c.surveyed},
                 {"Rotary", c.rotary},
                 {"Append", c.append},
                 {"ScaledCache", c.scaled_cache()},
                 {"MeanOfEmptyRows", c.mean_of_empty_rows}});
  text.AddFunction(c.program + c.bounds);
  return text;
}

}  // namespace

double RowBytesPerUs(Products products) {
  // Fitted to sweeps by bench/tune_decode on an H100.
  constexpr std::array kRates = {0.2e6, 2.1e6, 0.5e6, 4.6e6};
  return kRates[static_cast<size_t>(products)];
}

int PaddedWidth(Products products, int width) {
  const int slice = products == Products::kWarpGroups ? 64
                    : products == Products::kTf32     ? 32
                                                      : 16;
  return static_cast<int>(RoundUp(width, slice));
}

bool TakesFastTanh(const Call& call) {
  // Its error, times the cap, must stay far below that of half precision.
  return call.params.softcap > 0 && call.params.softcap <= 256 &&
         IsHalf(call.dtype);
}

bool CanFoldScale(const attention::Params& p) {
  return p.scale > 1e-20 && p.scale < 1e20 && p.softcap <= 0;
}

int FlashConfig::Padded(int width) const {
  return PaddedWidth(products, scaled_cache() ? (width + 31) / 32 * 32 : width);
}

int FlashConfig::padded_values() const {
  return channel_warps *
         Padded(static_cast<int>(CeilDiv(value_dim, channel_warps)));
}

int FlashConfig::shared_bytes() const {
  const auto pitch = [&](int padded, DType type) {
    return RowPitch(padded * static_cast<int>(SizeOf(type)));
  };
  const int rings = teams * stages * tile_keys *
                    (pitch(Padded(key_dim), cache_dtype) +
                     pitch(padded_values(), cache_dtype));
  const int queries =
      query_stages * block_rows() * pitch(Padded(head_dim), dtype);
  // What warps that share their rows pass on: weights and decays, or scores.
  const int passed = channel_warps == 1 ? 0
                     : hopper()         ? block_rows() * (2 * tile_keys + 16)
                                        : 2 * tile_keys * threads();
  const int tiles = rings + queries + passed +
                    (hopper() ? kHopperNoteBytes : 4 * block_rows());
  return finishes_rows()
             ? tiles
             : std::max(tiles, teams * block_rows() * state_bytes());
}

int64_t FlashConfig::Slots(const DeviceInfo& gpu) const {
  // Registers allow about twelve warps, or eight of 32 rows.
  const int by_registers =
      (warp_rows > 16 || channel_warps > 1 ? 256 : 384) / threads();
  return int64_t{gpu.multiprocessors} *
         std::clamp(by_registers, 1, gpu.BlocksSharing(shared_bytes()));
}

std::string FlashConfig::ToString() const {
  return fmt::format("w{}r{}k{}s{}q{}", threads() / 32, warp_rows, tile_keys,
                     stages, query_stages);
}

FlashConfig ChooseFlashConfig(const Call& call, const FlashOptions& options,
                              const DeviceInfo& gpu) {
  FlashConfig config = DescribeFeatures(call, options, gpu);
  const FlashTuning& tuning = options.tuning;
  if (config.hopper()) {
    ChooseHopperBlock(call, tuning, gpu, config);
    return config;
  }
  if (config.prompt && config.tensor_cores()) {
    ChoosePromptBlock(call, tuning, gpu, config);
  } else {
    ChooseBlock(call, gpu, config);
    if (tuning.warps > 0)
      config.teams = std::max(tuning.warps / config.team_warps(), 1);
  }
  if (tuning.tile_keys > 0) config.tile_keys = tuning.tile_keys;
  if (tuning.stages > 0) config.stages = tuning.stages;
  Shrink(config, gpu.shared_per_block);
  if (options.deals && config.value_dim <= 128)
    config.resident = static_cast<int>(config.Slots(gpu) / gpu.multiprocessors);
  // With more rows a dense call is short of instructions, not of L2 cache.
  config.reads_once =
      !config.prompt && (config.packed || config.warp_rows == 8) &&
      int64_t{call.params.group} * call.max_queries <= config.block_rows();
  return config;
}

KernelSource FlashSource(FlashConfig config,
                         std::string_view append_functions) {
  // A decoder streams its weights, so a short cache stays in L2 between steps.
  if (!append_functions.empty() && !config.packed) config.reads_once = false;
  ConfigText text = Text(config);
  if (config.hopper()) {
    AddHopperConfig(config, text);
    return EntrySource({.header = "flash/hopper",
                        .function = "FlashOnHopper<Config>",
                        .launch = "HopperLaunch",
                        .threads = config.threads() + 128,
                        .shared_bytes = config.shared_bytes()},
                       text);
  }
  constexpr std::array kMath = {"CoreMath", "TensorMath", "Tf32Math"};
  const bool appends = !append_functions.empty();
  text.AddFunction(append_functions);
  return EntrySource(
      {.header = appends ? "flash/append" : "flash/flash",
       .function = fmt::format("{}<Config, {}<Config>>",
                               appends ? "FlashAndAppend" : "Flash",
                               kMath[static_cast<size_t>(config.products)]),
       .launch = appends ? "AppendLaunch" : "FlashLaunch",
       .threads = config.threads(),
       .resident = config.resident,
       .shared_bytes = config.shared_bytes()},
      text);
}

KernelSource AppendSource(const FlashConfig& config) {
  return EntrySource({"flash/prepare", "AppendRowTile<Config>", "FlashLaunch",
                      config.threads()},
                     Text(config));
}

KernelSource SurveySource(const FlashConfig& config) {
  return EntrySource(
      {"flash/survey", "Survey<Config>", "SurveyLaunch", kSurveyThreads, 8},
      Text(config));
}

KernelSource MergeSource(const FlashConfig& config) {
  return EntrySource(
      {"flash/merge", "MergeApart<Config>", "FlashLaunch", config.threads()},
      Text(config));
}

}  // namespace graft::cuda
