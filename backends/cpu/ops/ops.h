// The CPU's elementwise, indexing and row kernels. Outputs are never empty.
#pragma once

#include <span>

#include "graft/backends/calls/params.h"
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

// A `recurrence`, whose state it updates in place.
void Scan(Inputs inputs, const TensorRef& output);

// Along the last axis, which is as long as `gain`.
void RmsNorm(const TensorRef& input, const TensorRef& gain, double epsilon,
             const TensorRef& output);

}  // namespace graft::cpu
