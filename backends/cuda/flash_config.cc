#include "graft/backends/cuda/flash_config.h"

#include <algorithm>
#include <bit>

#include "graft/backends/catalog.h"
#include "graft/backends/cuda/codegen.h"
#include "graft/ir/support/status.h"

namespace graft::cuda {
namespace {

using attention::Call;
using attention::Strided;

// Shared memory that the system keeps of each block's share.
constexpr int kReservedBytes = 1024;
constexpr int kWarps = 4;
constexpr int kStages = 3;
// Keys and values that a warp requests at a time.
constexpr int kTileBytesPerWarp = 8192;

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
          .bias = p.bias.data != nullptr,
          .mask = p.mask.data != nullptr,
          .alibi = p.alibi.data != nullptr,
          .softcap = p.softcap > 0,
          .rotary = p.preparation.cos.data != nullptr,
          .append = options.append,
          .mean_of_empty_rows = p.empty_row == attention::kEmptyIsMean};
}

int ChooseTileKeys(const FlashConfig& config) {
  if (!config.tensor_cores) return 16;
  // Scores share the registers with queries and outputs.
  const bool crowded = config.head_dim + config.value_dim > 256;
  const int most = config.page_size % 64 != 0 || crowded ? 32 : 64;
  const auto wanted = static_cast<unsigned>(
      kTileBytesPerWarp * config.row_warps / config.key_bytes());
  return std::clamp(static_cast<int>(std::bit_floor(wanted)), 16, most);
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

}  // namespace

int FlashConfig::Padded(int width) const {
  const int step = scaled_cache() ? 32 : 16;
  return (width + step - 1) / step * step;
}

int FlashConfig::shared_bytes() const {
  const auto pitch = [&](int width, DType type) {
    return Padded(width) * static_cast<int>(SizeOf(type)) + 16;
  };
  const int queries = block_rows() * (pitch(head_dim, dtype) + 4);
  const int rings =
      teams * stages * tile_keys *
      (pitch(head_dim, cache_dtype) + pitch(value_dim, cache_dtype));
  return std::max(queries + rings, teams * block_rows() * state_bytes());
}

FlashConfig ChooseFlashConfig(const Call& call, const FlashOptions& options,
                              const GpuLimits& limits) {
  FlashConfig config = DescribeFeatures(call, options);
  const FlashTuning& tuning = options.tuning;
  const int64_t rows = int64_t{call.params.group} * call.max_queries;
  // Few queries fill one block if they can, so that keys are read once.
  const int64_t most_row_warps =
      call.max_queries <= kMaxDecodeQueries && config.tensor_cores ? 8 : kWarps;
  config.warp_rows = rows <= 8 ? 8 : 16;
  config.row_warps = static_cast<int>(std::bit_ceil(static_cast<uint64_t>(
      std::clamp<int64_t>((rows + 15) / 16, 1, most_row_warps))));
  config.teams = std::max(
      (tuning.warps > 0 ? tuning.warps : kWarps) / config.row_warps, 1);
  config.tile_keys =
      tuning.tile_keys > 0 ? tuning.tile_keys : ChooseTileKeys(config);
  config.stages = tuning.stages > 0 ? tuning.stages : kStages;
  // Two blocks on a multiprocessor hide each other's start and finish.
  const int half = limits.shared_per_multiprocessor / 2 - kReservedBytes;
  if (tuning.stages == 0 && config.shared_bytes() > half) config.stages = 2;
  Shrink(config, limits.shared_per_block);
  return config;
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
                                    {"SharedBytes", c.shared_bytes()},
                                    {"MergeStates", c.merge_states()}}) {
    text += fmt::format("  static constexpr int k{} = {};\n", name, value);
  }
  for (const auto& [name, value] :
       {std::pair("Packed", c.packed),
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

KernelSource FlashSource(const FlashConfig& config) {
  return {
      fmt::format(
          "#include \"graft/backends/cuda/kernels/flash/flash.cuh\"\n{}"
          "extern \"C\" __global__ void __launch_bounds__(Config::kThreads, 1) "
          "kernel(const __grid_constant__ FlashLaunch launch) {{\n"
          "  Flash<Config, {}<Config>>(launch);\n}}\n",
          ConfigSource(config),
          config.tensor_cores ? "TensorMath" : "CoreMath"),
      config.threads(), config.shared_bytes()};
}

}  // namespace graft::cuda
