// Flash and linear attention over dense tensors, called directly on the
// caller's buffers and stream. A kernel is compiled at its first use.
#pragma once

#include "graft/ir/attention.h"
#include "graft/ir/linear_attention.h"
#include "graft/runtime/attention.h"

namespace graft {

// Tensors are in the device's memory, with any strides, and mean what they do
// to the `attention` op. Leave out those that do not apply.
struct FlashArguments {
  TensorRef query;  // [batch, heads, queries, d]
  TensorRef key;    // [batch, kv_heads, keys, d]
  TensorRef value;  // [batch, kv_heads, keys, dv]
  TensorRef bias;
  TensorRef mask;  // [batch, 1, 1, keys] for key padding.
  TensorRef sinks;
  TensorRef alibi;
  std::vector<TensorRef> sides;  // Of the score program.

  TensorRef output;       // [batch, heads, queries, dv]
  TensorRef log_sum_exp;  // Optional: f32 [batch, heads, queries].

  // `inputs` is ignored. `kernel` may name one; cuDNN runs only then, since it
  // makes a plan for each shape.
  Attention options;
};

// Likewise for the `linear_attention` op.
struct LinearArguments {
  TensorRef query;
  TensorRef key;
  TensorRef value;
  // Both or neither: the f32 sums over earlier keys, updated in place.
  TensorRef state;       // [batch, kv_heads, d, dv]
  TensorRef normaliser;  // [batch, kv_heads, d]
  TensorRef output;

  LinearAttention options;
};

// It depends on types, shapes, strides and options, and may be 0.
absl::StatusOr<int64_t> WorkspaceBytes(const Device& device,
                                       const FlashArguments& arguments);
absl::StatusOr<int64_t> WorkspaceBytes(const Device& device,
                                       const LinearArguments& arguments);

// Both only queue work, and can be captured into a CUDA graph. The output must
// not overlap an input.
absl::Status Attend(Device& device, const FlashArguments& arguments,
                    const CallContext& context);
absl::Status Attend(Device& device, const LinearArguments& arguments,
                    const CallContext& context);

}  // namespace graft
