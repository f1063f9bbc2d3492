// The CPU's kernel for each kind of Step. Outputs are never empty.
#pragma once

#include <span>

#include "graft/backends/attention/varlen_call.h"
#include "graft/backends/tensor_ref.h"
#include "graft/ir/graph.h"

namespace graft::cpu {

using Inputs = std::span<const TensorRef>;

void Copy(const TensorRef& input, const TensorRef& output);
void Count(int64_t first, const TensorRef& output);
void CastElements(const TensorRef& input, const TensorRef& output);
void Apply(Fn fn, Inputs inputs, const TensorRef& output);
attention::Fault Pick(const Gather& op, Inputs inputs, const TensorRef& output);
attention::Fault Put(const Scatter& op, const TensorRef& indices,
                     const TensorRef& updates, const TensorRef& output);

void RankRows(const TensorRef& input, const TensorRef& output);
void ReduceRows(Reduction kind, const TensorRef& input,
                const TensorRef& output);
void SumUpRows(const TensorRef& input, const TensorRef& output);
void SoftmaxRows(const TensorRef& input, const TensorRef& output);

void Multiply(const TensorRef& left, const TensorRef& right,
              const TensorRef& output);

// What Multiply does for f64 and integers, at a depth of at least one.
void MultiplyWide(const TensorRef& left, const TensorRef& right,
                  const TensorRef& output);

// Fused attention, in memory that is linear in the number of keys. Checks the
// key lengths before it writes anything.
attention::Fault Attend(const attention::Call& call);

// Checks every index, then copies the caches if it must, appends and attends.
attention::Fault AttendPacked(attention::VarlenCall packed);

void AttendLinearly(const attention::LinearCall& call);

// Along the last axis, which is as long as `gain`.
void RmsNorm(const TensorRef& input, const TensorRef& gain, double epsilon,
             const TensorRef& output);

}  // namespace graft::cpu
