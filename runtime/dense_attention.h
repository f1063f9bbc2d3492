// Flash attention, its gradients, and linear attention over dense tensors,
// called directly on the caller's buffers and stream. A kernel is compiled at
// its first use. Threads may share a device if each has its own stream and
// workspace.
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

  // `inputs` is ignored. `kernel` may name one; `cudnn` runs only then, since
  // it makes a plan for each shape.
  Attention options;

  TensorRef key_list;  // [batch, 1 or kv_heads, queries, n]
};

// Likewise for the `linear_attention` op.
struct LinearArguments {
  TensorRef query;
  TensorRef key;
  TensorRef value;
  // Optional, f32 and updated in place. The normalised rule takes both or
  // neither, and the others no normaliser.
  TensorRef state;       // [batch, heads of the values, d, dv]
  TensorRef normaliser;  // [batch, kv_heads, d]
  TensorRef output;

  LinearAttention options;

  // Those that the rule has.
  TensorRef decay;  // [batch, heads, tokens], or with an axis of d: logarithms.
  TensorRef beta;   // [batch, heads, tokens]
};

// For the gradients of a call with FlashArguments that has no optional input
// but a bias or a mask.
struct BackwardArguments {
  // As that call left them.
  TensorRef query;
  TensorRef key;
  TensorRef value;
  TensorRef output;
  // Optional. Only cuDNN needs it; Graft's own kernels recompute it in f32 at
  // no extra pass.
  TensorRef log_sum_exp;

  // Each has the type of its tensor. The first is read, and its strides may be
  // zero. The others are overwritten.
  TensorRef output_gradient;
  TensorRef query_gradient;
  TensorRef key_gradient;
  TensorRef value_gradient;

  // Those of the forward call, without a program, a kept prefix or another rule
  // for empty rows. `kernel` may name a backward kernel.
  Attention options;
  // The same bits on every run. False also admits cuDNN, which makes a plan for
  // each shape.
  bool deterministic = true;

  // Optional, as in the forward call. The bias gets no gradient, and the mask's
  // fill is -inf.
  TensorRef bias;
  TensorRef mask;
};

// It depends on types, shapes, strides, alignments and options, and may be 0.
absl::StatusOr<int64_t> WorkspaceBytes(const Device& device,
                                       const FlashArguments& arguments);
absl::StatusOr<int64_t> WorkspaceBytes(const Device& device,
                                       const LinearArguments& arguments);
absl::StatusOr<int64_t> WorkspaceBytes(const Device& device,
                                       const BackwardArguments& arguments);

// These only queue work, and can be captured into a CUDA graph. What a call
// writes must not overlap any other of its tensors.
absl::Status Attend(Device& device, const FlashArguments& arguments,
                    const CallContext& context);
absl::Status Attend(Device& device, const LinearArguments& arguments,
                    const CallContext& context);
absl::Status AttendBackward(Device& device, const BackwardArguments& arguments,
                            const CallContext& context);

}  // namespace graft
