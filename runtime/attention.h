// Attention kernels, called directly on the caller's buffers and stream.
// docs/varlen-attention.md defines every argument.
#pragma once

#include <absl/status/statusor.h>

#include "graft/ir/varlen_attention.h"
#include "graft/runtime/devices.h"

namespace graft {

// All tensors are in the device's memory; leave out those that do not apply.
// B requests bring T new tokens in all.
struct VarlenArguments {
  TensorRef query;         // [T, heads, d]
  TensorRef key;           // [T, kv_heads, d]
  TensorRef value;         // [T, kv_heads, dv]
  TensorRef cu_seqlens_q;  // [B + 1]
  TensorRef cu_seqlens_k;  // [B + 1], the past included.
  // [slots, kv_heads, capacity, d], or [blocks, block size, kv_heads, d].
  TensorRef past_key;
  TensorRef past_value;
  TensorRef kvcache_start;  // [B, max blocks] makes the cache paged.
  TensorRef slot_ids;       // [B]
  TensorRef rope_cos;       // [positions, r / 2]
  TensorRef rope_sin;
  TensorRef position_ids;  // [T]
  TensorRef q_norm_gain;   // [d]
  TensorRef k_norm_gain;
  TensorRef attn_mask;    // [heads or 1, T, keys]
  TensorRef head_sink;    // [heads]
  TensorRef kept_prefix;  // [] or [B]
  TensorRef k_scale;      // [], [kv_heads] or [kv_heads, d]
  TensorRef v_scale;
  TensorRef kv_position_offset;  // [B]

  // The past again, to append in place; or other memory, which gets a copy.
  TensorRef out_present_key;
  TensorRef out_present_value;
  // [T, heads, dv]. Rows from cu_seqlens_q[B] on are left as they are.
  TensorRef output;
  TensorRef log_sum_exp;  // Optional: f32 [T, heads].

  VarlenOptions options;
  // For the requests of many queries. If empty, the cheapest that admits them.
  std::string kernel;
};

// When a bad index is reported. Either way the call has then changed nothing.
enum class IndexErrors : uint8_t {
  // By the call, which waits for the stream unless that is being captured.
  kReturned,
  // By ReadVarlenStatus. The call only queues work.
  kDeferred,
};

struct CallContext {
  Stream stream;
  // Device memory that is aligned to 256 bytes. It may hold anything, and
  // serves one call at a time.
  void* workspace = nullptr;
  int64_t workspace_bytes = 0;
  IndexErrors index_errors = IndexErrors::kReturned;
};

// It depends on types, shapes, strides and options, never on tensors' values.
absl::StatusOr<int64_t> VarlenWorkspaceBytes(const Device& device,
                                             const VarlenArguments& arguments);

// Embeds the queries and new keys, appends to the cache, and attends. A kernel
// is compiled at its first use. A captured call follows the lengths and tables
// as they are at each replay.
absl::Status GroupQueryAttentionVarlen(Device& device,
                                       const VarlenArguments& arguments,
                                       const CallContext& context);

// The same, for a cache that already holds every key: it refuses key and value.
absl::Status AttentionOverCache(Device& device,
                                const VarlenArguments& arguments,
                                const CallContext& context);

// Waits for the stream. INVALID_ARGUMENT if the last call or replay that used
// the workspace met a bad index.
absl::Status ReadVarlenStatus(Device& device, const CallContext& context);

// For models that norm each head before the rotation. An output may be its
// input.
struct QkNormArguments {
  TensorRef query;  // [T, heads, d] or [T, heads * d]; the key likewise.
  TensorRef key;
  TensorRef q_norm_gain;  // [d]
  TensorRef k_norm_gain;
  TensorRef out_query;
  TensorRef out_key;
  double epsilon = 1e-6;
};

absl::Status QkRmsNorm(Device& device, const QkNormArguments& arguments,
                       Stream stream = {});

}  // namespace graft
