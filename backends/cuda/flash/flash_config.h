// Chooses the compile-time shape of a flash kernel, and writes its source.
#pragma once

#include <string>

#include "graft/backends/calls/call.h"
#include "graft/backends/cuda/context/gpu.h"
#include "graft/ir/split_model.h"

namespace graft::cuda {

// Overrides for the tuning sweep and for tests; 0 leaves a choice to the model.
struct FlashTuning {
  int warps = 0;
  int tile_keys = 0;
  int stages = 0;
  int splits = 0;
  int warp_rows = 0;
  int query_stages = 0;
  MergePlace merge = MergePlace::kCheapest;
  int most_splits = INT32_MAX;  // That the model may choose.
};

struct FlashOptions {
  std::string_view kernel;  // One of the catalog's flash kernels.
  // Whether the kernel appends the call's new keys and values itself.
  bool append = false;
  FlashTuning tuning;
  // Whether the blocks of a packed call start beside its prologue.
  bool deals = false;
  // Whether that prologue may have come before some other kernel.
  bool follows = false;
};

enum class Products : uint8_t { kCores, kTensorCores, kTf32, kWarpGroups };

// Rows times bytes of keys and values that a multiprocessor gets through, where
// arithmetic is the limit.
double RowBytesPerUs(Products products);

// A width as it lies in shared memory: a whole number of slices of a product.
int PaddedWidth(Products products, int width);
bool TakesFastTanh(const attention::Call& call);
// Whether the scale and the softcap let the softmax apply the former.
bool CanFoldScale(const attention::Params& p);

struct FlashConfig {
  DType dtype = DType::kF32;
  DType cache_dtype = DType::kF32;
  DType bias_dtype = DType::kF32;
  int head_dim = 0;
  int value_dim = 0;
  int key_dim = 0;  // As it is stored: a latent key lacks its value's channels.
  Products products = Products::kCores;
  bool prompt = false;  // Shaped for many rows.
  // A block is `teams` teams of `row_warps` warps, each with `warp_rows` rows,
  // and `channel_warps` times as many if warps share their rows' channels.
  int warp_rows = 16;
  int row_warps = 1;
  int channel_warps = 1;
  int teams = 1;
  int tile_keys = 16;
  int stages = 1;
  int query_stages = 1;
  int resident = 1;  // Blocks that must fit a multiprocessor's registers.
  int query_copy_bytes = 0;
  int cache_copy_bytes = 0;
  int output_copy_bytes = 0;
  int page_size = 0;
  // If positive, blocks deal a packed call's pieces for themselves, and a lane
  // measures this many requests.
  int dealt_per_lane = 0;
  bool follows = false;  // Such blocks wait before they read their operands.
  bool packed = false;
  bool live_lengths = false;
  bool one_query = false;
  bool reads_once = false;  // No two blocks share a tile of keys.
  bool window = false;
  bool log_sum_exp = false;
  bool sinks = false;
  bool bias = false;
  bool mask = false;
  bool listed = false;
  bool key_mask = false;  // All rows of a request share the mask, or a list.
  bool alibi = false;
  bool softcap = false;
  bool fast_tanh = false;
  bool folds_scale = false;  // The softmax applies the scale.
  bool rotary = false;
  bool append = false;
  bool mean_of_empty_rows = false;
  bool program_hides = false;  // Indices alone may make the program give -inf.
  bool surveyed = false;       // Its blocks can follow the plans of a survey.
  // Whether a thread has to hold an element of some tensor for each score.
  bool wide_sides = false;
  // The sources of the score program, and of the bounds on it.
  std::string program;
  std::string bounds;

  bool tensor_cores() const { return products != Products::kCores; }
  bool hopper() const { return products == Products::kWarpGroups; }
  // Warps write their rows straight from registers.
  bool finishes_rows() const {
    return prompt && IsHalf(cache_dtype) && tensor_cores() &&
           (channel_warps == 1 || hopper());
  }

  // Those that compute. On Hopper, another warpgroup loads.
  int threads() const { return 32 * team_warps() * teams; }
  int team_warps() const { return row_warps * channel_warps; }
  int block_rows() const { return warp_rows * row_warps; }
  // That a survey makes for a block: on Hopper, one for each warpgroup.
  int plans() const { return hopper() ? row_warps / 4 : 1; }
  bool scaled_cache() const { return SizeOf(cache_dtype) == 1; }
  int Padded(int width) const;
  int padded_values() const;
  int warp_channels() const { return padded_values() / channel_warps; }
  int key_bytes() const {
    return (key_dim + value_dim) * static_cast<int>(SizeOf(cache_dtype));
  }
  int state_bytes() const { return 4 * (padded_values() + 4); }
  int shared_bytes() const;
  // Blocks that the GPU runs at once.
  int64_t Slots(const DeviceInfo& gpu) const;
  // Warps, their rows, the keys of a tile, and both kinds of stages.
  std::string ToString() const;
};

// The result serves every call that differs from this one only in smaller sizes
// or better alignment.
FlashConfig ChooseFlashConfig(const attention::Call& call,
                              const FlashOptions& options,
                              const DeviceInfo& gpu);

// Given the functions of flash/append.cuh, the kernel takes
// AppendLaunch.
KernelSource FlashSource(FlashConfig config,
                         std::string_view append_functions = "");
// The launch that appends for a kernel which does not do so itself.
KernelSource AppendSource(const FlashConfig& config);
// The launch that follows one with `merges_apart`.
KernelSource MergeSource(const FlashConfig& config);
KernelSource SurveySource(const FlashConfig& config);

}  // namespace graft::cuda
