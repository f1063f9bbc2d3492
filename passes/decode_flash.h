// The entry for a model layer that knows where its decode attention is.
#pragma once

#include "graft/passes/fuse_attention.h"

namespace graft {

// A decomposed attention region that is already in the graph. The caller
// vouches that it computes what `attention` does with these operands and
// attributes; the optimiser decides the rest.
struct DecodeFlashSpec {
  Value query;   // [batch, heads, queries, d]
  Value key;     // [batch, kv_heads, capacity, d]
  Value value;   // [batch, kv_heads, capacity, dv]
  Value output;  // The region's result: [batch, heads, queries, dv].
  // The attended prefix, i32 or i64, [] or [batch]. Without it, every key.
  Value k_len;
  Value alibi_slopes;  // Optional: f32 [heads].
  double scale = 1;
  double softcap = 0;
  int64_t window = 0;
  bool causal = false;
  EmptyRow empty_row = EmptyRow::kNan;
};

// Whether a bound CUDA kernel admits the region on a GPU that is present. An
// error if the spec does not describe attention on values of the graph.
absl::StatusOr<Decision> FlashDecodeAdmissible(
    const Graph& graph, const DecodeFlashSpec& spec,
    const FlashArmCapability& capability);

// Puts a Branch in place of `spec.output` if the region is admissible, and
// selects by `policy`. That renumbers the graph's values, so offer all of a
// graph's regions in one call. Declining changes nothing; nor does an error.
absl::StatusOr<std::vector<Remark>> OfferDecodeFlashArm(
    Graph& graph, const std::vector<DecodeFlashSpec>& specs,
    const FlashArmCapability& capability, ArmPolicy policy = ArmPolicy::kAuto);

inline absl::StatusOr<Remark> OfferDecodeFlashArm(
    Graph& graph, const DecodeFlashSpec& spec,
    const FlashArmCapability& capability, ArmPolicy policy = ArmPolicy::kAuto) {
  absl::StatusOr<std::vector<Remark>> remarks =
      OfferDecodeFlashArm(graph, std::vector{spec}, capability, policy);
  if (!remarks.ok()) return remarks.status();
  return remarks->front();
}

}  // namespace graft
