#include "graft/backends/cuda/flash/hopper.h"

#include <algorithm>
#include <numeric>

#include "graft/backends/cuda/driver/driver.h"
#include "graft/ir/support/text.h"

namespace graft::cuda {
namespace {

using attention::Call;

constexpr int kPanelElements = 64;
constexpr Range kShortPrompts{129, 768};

// The keys that TMA fetches at a time; 0 if it cannot serve. A box
// is a whole number of the eight rows that are swizzled together.
int BoxKeys(const FlashConfig& config) {
  if (config.cache_copy_bytes < 16 || config.listed) return 0;
  if (config.page_size % config.tile_keys == 0) return config.tile_keys;
  const int common = std::gcd(config.page_size, config.tile_keys);
  return common % 8 == 0 ? common : 0;
}

// One of a tensor's three outer axes, and how much of it a box takes.
struct Axis {
  int64_t stride;
  int64_t extent;
  int box = 1;
};

// False if TMA cannot address the tensor; `axes` go from the inside
// out. The kernel takes index 0 on an axis of stride 0.
bool Describe(void* data, int width, const std::array<Axis, 3>& axes,
              CopyMap& map) {
  std::array<cuuint64_t, 4> extents = {static_cast<cuuint64_t>(width)};
  std::array<cuuint32_t, 4> box = {kPanelElements};
  std::array<cuuint64_t, 3> strides = {};
  for (size_t i = 0; i < axes.size(); ++i) {
    const Axis& axis = axes[i];
    if (axis.stride < 0 ||
        (axis.stride == 0 && axis.box > 1 && axis.extent > 1))
      return false;
    extents[i + 1] = axis.stride == 0 ? 1 : axis.extent;
    strides[i] = (axis.stride == 0 ? width : axis.stride) * sizeof(uint16_t);
    box[i + 1] = axis.box;
  }
  const std::array<cuuint32_t, 4> dense = {1, 1, 1, 1};
  static_assert(sizeof(CopyMap) == sizeof(CUtensorMap));
  return Driver().cuTensorMapEncodeTiled(
             reinterpret_cast<CUtensorMap*>(&map),
             CU_TENSOR_MAP_DATA_TYPE_UINT16, extents.size(), data,
             extents.data(), strides.data(), box.data(), dense.data(),
             CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

bool DescribeCache(const attention::Strided& cache, int width,
                   const FlashConfig& config, const Call& call, CopyMap& map) {
  const attention::Params& p = call.params;
  return BoxKeys(config) > 0 &&
         DescribeTokens(cache,
                        {call.cache_rows, p.kv_heads,
                         p.page_size > 0 ? p.page_size : p.keys, width},
                        BoxKeys(config), map);
}

// A box is a tile of rows: some tokens, each with a group of neighbouring
// heads, or a part of one token's group.
bool MapsRows(const FlashConfig& config, const attention::Params& p) {
  return config.block_rows() % p.group == 0 ||
         p.group % config.block_rows() == 0;
}

bool DescribeQueries(const FlashConfig& config, const Call& call,
                     CopyMap& map) {
  const attention::Params& p = call.params;
  if (config.query_copy_bytes < 16 || config.listed || !MapsRows(config, p) ||
      (p.group > 1 && p.group_step != 1))
    return false;
  return Describe(
      p.query.data, config.head_dim,
      {{{p.query.head, int64_t{p.kv_heads} * p.group,
         std::min(p.group, config.block_rows())},
        {p.query.token, config.packed ? call.total_queries : p.queries,
         std::max(config.block_rows() / p.group, 1)},
        {p.query.batch, p.batch}}},
      map);
}

// It ends before a pipeline of large tiles has filled, much of its last tile is
// padding, and it may leave multiprocessors without a block of 128 rows.
void FitShortPrompt(const Call& call, const DeviceInfo& gpu,
                    FlashConfig& config) {
  constexpr int kSmallerTile = 112;
  const attention::Params& p = call.params;
  config.row_warps = 8;
  if (config.warp_channels() <= 64) {
    if (CeilDiv(call.max_keys, kSmallerTile) ==
        CeilDiv(call.max_keys, config.tile_keys))
      config.tile_keys = kSmallerTile;
    return;
  }
  config.tile_keys = 64;
  if (10 * call.total_queries * p.group * p.kv_heads <=
      int64_t{7} * 128 * gpu.multiprocessors)
    config.row_warps = 4;
}

}  // namespace

bool DescribeTokens(const attention::Strided& tensor,
                    const std::array<int64_t, 4>& shape, int box_tokens,
                    CopyMap& map) {
  return Describe(tensor.data, static_cast<int>(shape[3]),
                  {{{tensor.token, shape[2], box_tokens},
                    {tensor.head, shape[1]},
                    {tensor.batch, shape[0]}}},
                  map);
}

void ChooseHopperBlock(const Call& call, const FlashTuning& tuning,
                       const DeviceInfo& gpu, FlashConfig& config) {
  // Registers hold a tile's scores and weights beside the outputs.
  const int outputs = config.warp_channels();
  const bool sides = config.wide_sides;
  config.tile_keys = outputs <= 128 && !sides        ? 128
                     : sides || config.page_size > 0 ? 64
                                                     : 80;
  if (sides && outputs > 128) config.tile_keys = 32;
  // With narrow heads the softmax takes as long as the products, and a third
  // warpgroup keeps both busy. Its taller tiles waste more of a short causal
  // mask.
  const bool short_causal =
      (call.params.causal || config.surveyed) &&
      int64_t{call.max_queries} * call.params.group < 1536;
  const bool plain =
      !config.rotary && (config.folds_scale ||
                         (config.surveyed && !sides && !config.program_hides &&
                          !config.softcap && !config.alibi));
  config.row_warps =
      std::max(config.head_dim, outputs) <= 64 && plain && !short_causal ? 12
                                                                         : 8;
  if (config.tile_keys == 128 && !config.live_lengths &&
      kShortPrompts.Contains(call.max_queries) &&
      kShortPrompts.Contains(call.max_keys))
    FitShortPrompt(call, gpu, config);
  if (config.channel_warps > 1) {
    config.row_warps = 4;
    config.tile_keys = std::min(config.tile_keys, 64);
  }
  config.stages = 4;
  config.query_stages = 2;
  if (tuning.warps > 0 && config.channel_warps == 1)
    config.row_warps = tuning.warps;
  if (tuning.tile_keys > 0) config.tile_keys = tuning.tile_keys;
  if (tuning.stages > 0) config.stages = tuning.stages;
  if (tuning.query_stages > 0) config.query_stages = tuning.query_stages;
  while (config.shared_bytes() > gpu.shared_per_block) {
    if (config.stages > 2) {
      --config.stages;
    } else if (config.query_stages > 1) {
      config.query_stages = 1;
    } else {
      config.tile_keys -= 16;
    }
  }
}

void AddHopperConfig(const FlashConfig& config, ConfigText& text) {
  // The block has 504 registers for each three threads, or 512 for each four.
  const int consumer = config.row_warps > 8       ? 160
                       : config.channel_warps > 1 ? 216
                       : config.warp_channels() > 128 || config.tile_keys > 128
                           ? 232
                           : 224;
  text.AddIntegers(
      {{"QueryStages", config.query_stages},
       {"BoxKeys", BoxKeys(config)},
       {"ProducerRegisters", consumer == 160 ? 32 : 504 - 2 * consumer},
       {"ConsumerRegisters", consumer}});
  text.AddFunction(KeyProductSource(config.dtype, config.tile_keys));
  text.AddFunction(ValueProductSource(config.dtype, config.warp_channels()));
}

absl::Status LaunchOnHopper(const Gpu& gpu, const Kernel& kernel,
                            const FlashConfig& config, const Call& call,
                            const FlashLaunch& launch, int64_t tickets,
                            StreamHandle stream) {
  if (tickets == 0) return absl::OkStatus();
  if (tickets > INT32_MAX)
    return OutOfRange("{} row tiles are above the limit of {}", tickets,
                      INT32_MAX);
  const Gpu::Scope scope(gpu);
  HopperLaunch own{.tickets = static_cast<unsigned>(tickets), .flash = launch};
  own.maps_queries = DescribeQueries(config, call, own.query_map);
  own.maps_cache =
      (config.key_dim == 0 || DescribeCache(call.params.key, config.key_dim,
                                            config, call, own.key_map)) &&
      DescribeCache(call.params.value, config.value_dim, config, call,
                    own.value_map);
  return gpu.Launch(kernel,
                    std::min<int64_t>(tickets, gpu.info().multiprocessors), own,
                    stream, Ordering::kOverlapsPrevious);
}

}  // namespace graft::cuda
