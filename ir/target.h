// Plain descriptions of devices and kernels: all the optimiser knows of
// hardware.
#pragma once

#include <array>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "graft/ir/dim.h"
#include "graft/ir/dtype.h"

namespace graft {

enum class Backend : uint8_t { kCpu, kCuda };

constexpr auto EnumNames(Backend) { return std::array{"cpu", "cuda"}; }

// A device's peak rates. Only cost estimates read them.
struct DeviceSpeed {
  double launch_us = 0;
  double bytes_per_us = 0;
  double core_flops_per_us = 0;    // f32 on ordinary cores.
  double tensor_flops_per_us = 0;  // f16 on tensor cores.
};

struct DeviceInfo {
  Backend backend = Backend::kCpu;
  int ordinal = 0;
  std::string name;
  int sm = 0;  // CUDA compute capability: 90 for sm_90.
  std::optional<DeviceSpeed> speed;
  std::set<std::string> libraries;  // Those that kernels may use on it.
  // Of a GPU, in bytes but for the first; 0 if unknown.
  int multiprocessors = 0;
  int shared_per_block = 0;
  int shared_per_multiprocessor = 0;
  int64_t l2_bytes = 0;
  int64_t memory_bytes = 0;

  // How many blocks of this much shared memory fit a multiprocessor; at
  // least 1.
  int BlocksSharing(int bytes) const;
  // "cpu" or "cuda:0 (sm_90)".
  std::string ToString() const;
};

using Topology = std::vector<DeviceInfo>;

// What an attention site may need beyond softmax(scale * q k^T) v.
enum class Feature : uint8_t {
  kCausal,
  kWindow,
  kSoftcap,
  kAlibi,
  kSinks,
  kBias,
  kMask,
  kCapacityKv,  // A live length shorter than the key axis.
  kValueDim,    // Values of another width than keys.
  kPacked,      // Requests of different lengths, and the append to their cache.
  kPagedKv,
  kQuantisedKv,
  kRotary,  // And the norm after it.
  kKeptPrefix,
  kScoreProgram,
  kOffset,  // Causal or window bounds that are not aligned with the last key.
  kState,   // Of linear attention.
  // Of gradients: the same bits on every run, and doing without the forward
  // call's log-sum-exp.
  kDeterministic,
  kNoLogSumExp,
  kLogSumExp,  // As a result of the op.
  kLatent,
  kKeyList,
  // Of a recurrence: a decay for each head, one for each channel, and beta.
  kDecay,
  kChannelDecay,
  kDelta,
};

constexpr auto EnumNames(Feature) {
  return std::array{
      "causal",    "window",        "softcap",        "alibi",
      "sinks",     "bias",          "mask",           "capacity_kv",
      "value_dim", "packed",        "paged_kv",       "quantised_kv",
      "rotary",    "kept_prefix",   "score_program",  "offset",
      "state",     "deterministic", "no_log_sum_exp", "log_sum_exp",
      "latent",    "key_list",      "decay",          "channel_decay",
      "delta"};
}

// What is unusual about a problem. A kernel takes each unless it says
// otherwise.
enum class Quirk : uint8_t {
  kTiledHeads,
  kScaleNotPositive,
  kWindowWithoutCausal,
  kNanGuard,
  kRowsWithoutKeys,  // Possibly: no keys, or more causal queries than keys.
  kVaryingBatch,
  kHugeBatch,     // More than 65,535 batch entries or heads.
  kRaggedLatent,  // Latent values whose width is no multiple of 16.
};

constexpr auto EnumNames(Quirk) {
  return std::array{
      "tiled_heads", "scale_not_positive", "window_without_causal",
      "nan_guard",   "rows_without_keys",  "varying_batch",
      "huge_batch",  "ragged_latent"};
}

// kBackward is the gradients of softmax attention; no graph holds it. kLinear
// is the normalised rule of linear attention, and kRecurrent the others.
enum class AttentionKind : uint8_t { kSoftmax, kLinear, kBackward, kRecurrent };

constexpr auto EnumNames(AttentionKind) {
  return std::array{"softmax", "linear", "backward", "recurrent"};
}

// time = launch_us * launches + max(bytes / bandwidth, flops / rate), each
// peak taken at the stated share.
struct KernelCost {
  double launches = 1;
  double bandwidth_share = 1;
  double flops_share = 1;
  bool tensor_cores = false;
  // The rows (queries times group) of a KV head take as long as the next
  // multiple of this.
  int64_t row_tile = 1;
  // If positive, a block takes at most this many rows, and each block reads the
  // keys and values again. With few blocks it splits the keys, and the time is
  // at least that of ir/split_model.h.
  int64_t block_rows = 0;
};

// From a head dim on, a block needs this much shared memory.
struct SharedMemoryNeed {
  DType dtype = DType::kF32;
  int64_t from_head_dim = 0;
  int64_t bytes = 0;
};

// A kernel's promise: it runs every problem inside these limits.
struct KernelEnvelope {
  std::string name;
  Backend backend = Backend::kCuda;
  AttentionKind kind = AttentionKind::kSoftmax;
  Range sm;
  std::set<DType> dtypes;
  Range head_dim;             // Of keys and of values.
  int64_t head_dim_step = 1;  // Both are multiples of it.
  Range queries = {0, INT32_MAX};
  Range keys = {0, INT32_MAX};
  std::set<Feature> features;
  // It plans for exact sizes, so it takes no site whose sizes vary.
  bool fixed_sizes = false;
  std::string library;  // One that the device must have.
  // Without a cost the kernel's arm is emitted, but only selected on request.
  std::optional<KernelCost> cost;
  std::set<Quirk> refuses;
  std::vector<SharedMemoryNeed> shared_memory;
  int64_t max_value_dim = INT32_MAX;  // Where values must be narrower still.
};

}  // namespace graft
