#include "graft/backends/cuda/flash_config.h"

#include <algorithm>
#include <bit>

#include "graft/backends/catalog.h"
#include "graft/backends/cuda/codegen.h"
#include "graft/backends/cuda/kernels/flash/launch.h"
#include "graft/ir/support/status.h"

namespace graft::cuda {
namespace {

using attention::Call;
using attention::Strided;

// Shared memory that the system keeps of each block's share.
constexpr int kReservedBytes = 1024;
// The rest was chosen from sweeps by bench/tune_decode on an H100.
constexpr int kWarps = 8;
constexpr int kPromptWarps = 4;
// Keys and values that a block requests at a time; it has two such stages.
constexpr int kStageBytes = 64 << 10;

// The widest copy, up to 16 bytes, that suits every row of a tensor.
int CopyBytes(const Strided& tensor, DType dtype, int width) {
  const int64_t size = SizeOf(dtype);
  if (tensor.channel != 1) return static_cast<int>(size);
  const auto steps = static_cast<uint64_t>(
      (tensor.batch | tensor.head | tensor.token | width) * size);
  return 1 << std::countr_zero(reinterpret_cast<uintptr_t>(tensor.data) |
                               steps | 16);
}

FlashConfig DescribeFeatures(const Call& call, const FlashOptions& options) {
  const attention::Params& p = call.params;
  return {.dtype = call.dtype,
          .cache_dtype = call.cache_dtype,
          .bias_dtype = call.bias_dtype,
          .head_dim = call.head_dim,
          .value_dim = call.value_dim,
          .tensor_cores = options.tensor_cores,
          .query_copy_bytes = CopyBytes(p.query, call.dtype, call.head_dim),
          .cache_copy_bytes =
              std::min(CopyBytes(p.key, call.cache_dtype, call.head_dim),
                       CopyBytes(p.value, call.cache_dtype, call.value_dim)),
          .page_size = p.page_size,
          .packed = p.query_starts.data != nullptr,
          .live_lengths =
              p.query_starts.data != nullptr || p.key_length.data != nullptr,
          .one_query = call.max_queries <= 1,
          .vector_output = CopyBytes(p.output, call.dtype, call.value_dim) >=
                           4 * SizeOf(call.dtype),
          .log_sum_exp = p.log_sum_exp.data != nullptr,
          .sinks = p.sinks.data != nullptr || p.zero_sink,
          .bias = p.bias.data != nullptr,
          .mask = p.mask.data != nullptr,
          .alibi = p.alibi.data != nullptr,
          .softcap = p.softcap > 0,
          .rotary = p.preparation.cos.data != nullptr,
          .append = options.append,
          .mean_of_empty_rows = p.averages_empty_rows};
}

int ChooseTileKeys(const FlashConfig& config, int stage_bytes) {
  if (!config.tensor_cores) return 16;
  // Scores share the registers with queries and outputs.
  const bool crowded = config.head_dim + config.value_dim > 256;
  const int most = config.page_size % 64 != 0 || crowded ? 32 : 64;
  const auto wanted =
      static_cast<unsigned>(stage_bytes / config.teams / config.key_bytes());
  return std::clamp(static_cast<int>(std::bit_floor(wanted)), 16, most);
}

// One large block on each multiprocessor streams fastest. When blocks come in
// several waves, two of half the size hide each other's start and finish.
void ChooseBlock(const Call& call, const GpuLimits& limits,
                 FlashConfig& config) {
  const attention::Params& p = call.params;
  const int64_t rows = int64_t{p.group} * call.max_queries;
  const bool prompt = call.max_queries > kMaxDecodeQueries;
  const bool waves =
      !call.batch_invariant &&
      int64_t{p.batch} * p.kv_heads > int64_t{2} * limits.multiprocessors;
  // Few queries fill one block if they can, so that keys are read once.
  const int64_t most_row_warps =
      prompt || !config.tensor_cores ? kPromptWarps : kWarps;
  // On ordinary cores, 16 rows of wide outputs would spill.
  config.warp_rows =
      rows <= 8 || (!config.tensor_cores && config.value_dim > 128) ? 8 : 16;
  config.row_warps =
      static_cast<int>(std::bit_ceil(static_cast<uint64_t>(std::clamp<int64_t>(
          CeilDiv(rows, config.warp_rows), 1, most_row_warps))));
  const int stage_bytes = prompt || waves ? kStageBytes / 2 : kStageBytes;
  // Fewer warps on larger tiles leave less to merge. That pays with 16 rows,
  // and when their threads still cover the outputs, four each, in one round.
  const bool one_round =
      rows * config.value_dim <= int64_t{4} * 32 * kWarps / 2 &&
      config.key_bytes() >= 512 && !config.append && config.page_size % 32 == 0;
  const bool few_warps = prompt || waves ||
                         (config.tensor_cores && config.row_warps == 1 &&
                          (config.warp_rows == 16 || one_round));
  const int fitting = stage_bytes / (16 * config.key_bytes());
  config.teams = std::max(
      std::min((few_warps ? kWarps / 2 : kWarps) / config.row_warps, fitting),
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

std::string ConfigSource(const FlashConfig& c) {
  std::string text =
      "using namespace graft;\nusing namespace graft::cuda;\nstruct Config {\n";
  // An 8-bit cache widens exactly, and cheaply, to f16.
  const DType operand =
      c.scaled_cache() && IsHalf(c.dtype) ? DType::kF16 : c.dtype;
  for (const auto& [name, dtype] : {std::pair("Element", c.dtype),
                                    {"Cache", c.cache_dtype},
                                    {"Operand", operand},
                                    {"Bias", c.bias_dtype}}) {
    text += fmt::format("  using {} = {};\n", name, DeviceType(dtype));
  }
  for (const auto& [name, value] : {std::pair("HeadDim", c.head_dim),
                                    {"ValueDim", c.value_dim},
                                    {"PaddedHeadDim", c.Padded(c.head_dim)},
                                    {"PaddedValueDim", c.Padded(c.value_dim)},
                                    {"WarpRows", c.warp_rows},
                                    {"RowWarps", c.row_warps},
                                    {"Teams", c.teams},
                                    {"Threads", c.threads()},
                                    {"BlockRows", c.block_rows()},
                                    {"TileKeys", c.tile_keys},
                                    {"Stages", c.stages},
                                    {"QueryCopyBytes", c.query_copy_bytes},
                                    {"CacheCopyBytes", c.cache_copy_bytes},
                                    {"PageSize", c.page_size},
                                    {"SharedBytes", c.shared_bytes()}}) {
    text += fmt::format("  static constexpr int k{} = {};\n", name, value);
  }
  for (const auto& [name, value] :
       {std::pair("Packed", c.packed),
        {"LiveLengths", c.live_lengths},
        {"OneQuery", c.one_query},
        {"VectorOutput", c.vector_output},
        {"LogSumExp", c.log_sum_exp},
        {"Sinks", c.sinks},
        {"Bias", c.bias},
        {"Mask", c.mask},
        {"Alibi", c.alibi},
        {"Softcap", c.softcap},
        {"Rotary", c.rotary},
        {"Append", c.append},
        {"ScaledCache", c.scaled_cache()},
        {"MeanOfEmptyRows", c.mean_of_empty_rows}}) {
    text += fmt::format("  static constexpr bool k{} = {};\n", name, value);
  }
  return text + "};\n";
}

std::string EntrySource(const FlashConfig& config, std::string_view function) {
  return fmt::format(
      "#include \"graft/backends/cuda/kernels/flash/flash.cuh\"\n{}"
      "extern \"C\" __global__ void __launch_bounds__(Config::kThreads, 1)\n"
      "kernel(const __grid_constant__ FlashLaunch launch) {{ {}(launch); }}\n",
      ConfigSource(config), function);
}

}  // namespace

int FlashConfig::Padded(int width) const {
  const int step = scaled_cache() ? 32 : 16;
  return (width + step - 1) / step * step;
}

int FlashConfig::shared_bytes() const {
  const auto pitch = [&](int width, DType type) {
    return RowPitch(Padded(width) * static_cast<int>(SizeOf(type)));
  };
  const int queries = block_rows() * (pitch(head_dim, dtype) + 4);
  const int rings =
      teams * stages * tile_keys *
      (pitch(head_dim, cache_dtype) + pitch(value_dim, cache_dtype));
  return std::max(queries + rings, teams * block_rows() * state_bytes());
}

int64_t FlashConfig::Slots(const GpuLimits& limits) const {
  // Registers allow about twelve warps.
  return int64_t{limits.multiprocessors} *
         std::clamp(limits.shared_per_multiprocessor /
                        (shared_bytes() + kReservedBytes),
                    1, std::max(384 / threads(), 1));
}

FlashConfig ChooseFlashConfig(const Call& call, const FlashOptions& options,
                              const GpuLimits& limits) {
  FlashConfig config = DescribeFeatures(call, options);
  ChooseBlock(call, limits, config);
  const FlashTuning& tuning = options.tuning;
  if (tuning.warps > 0)
    config.teams = std::max(tuning.warps / config.row_warps, 1);
  if (tuning.tile_keys > 0) config.tile_keys = tuning.tile_keys;
  if (tuning.stages > 0) config.stages = tuning.stages;
  Shrink(config, limits.shared_per_block);
  return config;
}

KernelSource FlashSource(const FlashConfig& config) {
  return {EntrySource(config, fmt::format("Flash<Config, {}<Config>>",
                                          config.tensor_cores ? "TensorMath"
                                                              : "CoreMath")),
          config.threads(), config.shared_bytes()};
}

KernelSource AppendSource(const FlashConfig& config) {
  return {EntrySource(config, "AppendRowTile<Config>"), config.threads()};
}

}  // namespace graft::cuda
