// Grouped-query attention over packed requests and a KV cache.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "graft/ir/attribute.h"

namespace graft {

// Which channels rotate together.
enum class RotaryMode : uint8_t {
  kHalfSplit,    // i and i + R/2
  kInterleaved,  // 2i and 2i + 1
};

constexpr auto EnumNames(RotaryMode) {
  return std::array{"half_split", "interleaved"};
}

// The arguments that are not tensors. docs/varlen-attention.md defines them
// all.
struct VarlenOptions {
  bool is_causal = true;
  std::optional<double> q_scale;  // In place of 1 / sqrt(d).
  double softcap = 0;             // Off unless positive.
  int64_t sliding_window = 0;     // Off unless positive.
  bool smooth_softmax = false;    // A sink of 0.
  RotaryMode rotary_mode = RotaryMode::kHalfSplit;
  std::optional<double> qk_norm_eps;
  // For queries, keys and values of rank 2.
  std::optional<int64_t> num_heads;
  std::optional<int64_t> kv_num_heads;
  // Bounds that size the launch. One that is too small is an error.
  std::optional<int64_t> max_seqlen_q;
  std::optional<int64_t> max_seqlen_k;
  // A request's bits do not depend on what else is in the batch.
  bool batch_invariant = false;

  static constexpr auto Attributes() {
    using O = VarlenOptions;
    return std::tuple{Attribute{"is_causal", &O::is_causal},
                      Attribute{"q_scale", &O::q_scale},
                      Attribute{"softcap", &O::softcap},
                      Attribute{"sliding_window", &O::sliding_window},
                      Attribute{"smooth_softmax", &O::smooth_softmax},
                      Attribute{"rotary_mode", &O::rotary_mode},
                      Attribute{"qk_norm_eps", &O::qk_norm_eps},
                      Attribute{"num_heads", &O::num_heads},
                      Attribute{"kv_num_heads", &O::kv_num_heads},
                      Attribute{"max_seqlen_q", &O::max_seqlen_q},
                      Attribute{"max_seqlen_k", &O::max_seqlen_k},
                      Attribute{"batch_invariant", &O::batch_invariant}};
  }
};

// The optional operands that follow query, cu_seqlens_q and cu_seqlens_k.
enum class VarlenInput : uint8_t {
  kKey,
  kValue,
  kPastKey,
  kPastValue,
  kKvcacheStart,
  kSlotIds,
  kRopeCos,
  kRopeSin,
  kPositionIds,
  kQNormGain,
  kKNormGain,
  kAttnMask,
  kHeadSink,
  kKeptPrefix,
  kKScale,
  kVScale,
  kKvPositionOffset,
};

constexpr auto EnumNames(VarlenInput) {
  return std::array{"key",
                    "value",
                    "past_key",
                    "past_value",
                    "kvcache_start",
                    "slot_ids",
                    "rope_cos",
                    "rope_sin",
                    "position_ids",
                    "q_norm_gain",
                    "k_norm_gain",
                    "attn_mask",
                    "head_sink",
                    "kept_prefix",
                    "k_scale",
                    "v_scale",
                    "kv_position_offset"};
}

// What the operands' types say.
struct VarlenSizes {
  Dim requests;
  Dim tokens;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_dim = 0;
  int64_t value_dim = 0;
  int64_t page_size = 0;  // 0 unless the cache is paged.
  Dim capacity;           // The most keys that a request can have.
  DType cache_dtype = DType::kF32;
  bool appends = false;
  bool has_past = false;
};

// Yields the output and, if it has both new keys and a past, the present key
// and value caches. The requests must cover every token.
struct VarlenAttention {
  static constexpr std::string_view kName = "varlen_attention";
  static constexpr int kArity = kVariadic;
  static constexpr bool kHasDecomposition = true;
  std::vector<VarlenInput> inputs;
  VarlenOptions options;
  // The kernel that runs the op. Planning sets it and ignores what it was.
  std::string kernel;

  static constexpr auto Attributes() {
    return std::tuple{Attribute{"inputs", &VarlenAttention::inputs},
                      Attribute{"options", &VarlenAttention::options},
                      Attribute{"kernel", &VarlenAttention::kernel}};
  }
  absl::StatusOr<std::vector<Type>> Infer(OperandTypes operands) const;
  // Checks every type and option.
  absl::StatusOr<VarlenSizes> Measure(OperandTypes operands) const;

  // The entry of `operands` that is `input`, or null if the op has none.
  template <class Operands>
  auto Find(VarlenInput input, Operands& operands) const {
    return FindOptional(inputs, input, operands);
  }
};

}  // namespace graft
