#pragma once

#include <span>

#include "graft/ir/builder.h"

namespace graft {

// Adds primitives that compute `op`, in at least f32. The operands must be
// ones that the op accepts.
Value DecomposeAttention(Builder& builder, const Attention& op,
                         std::span<const Value> operands);

std::vector<Value> DecomposeLinear(Builder& builder, const LinearAttention& op,
                                   std::span<const Value> operands);

// [batch, heads, m, k] times [batch, kv_heads, k, n].
Value PerHeadProduct(Builder& builder, HeadOrder order, Value left,
                     Value right);

// [batch, kv_heads, ...] with each of those once for each head that reads it.
Value ForEachHead(Builder& builder, HeadOrder order, Value x, const Dim& heads);

std::vector<Value> DecomposeVarlen(Builder& builder, const VarlenAttention& op,
                                   std::span<const Value> operands);

Value DecomposeDequantize(Builder& builder, const Dequantize& op,
                          std::span<const Value> operands);

// Adds the decomposition of a node that has one, whose operands are values of
// the builder. What it adds may have decompositions too; `inner` rewrites
// those.
std::vector<Value> Decompose(Builder& builder, const Node& node,
                             const Builder::Rewriter& inner = nullptr);

// Over the last axis, as the pairs of Attention::log_sum_exp.
Value LogSumExp(Builder& builder, Value scores);

// What the op's softmax takes and what it gives, as [batch, heads, queries,
// keys] in at least f32.
Value AttentionScores(Builder& builder, const Attention& op,
                      std::span<const Value> operands);
Value AttentionWeights(Builder& builder, const Attention& op,
                       std::span<const Value> operands);

}  // namespace graft
