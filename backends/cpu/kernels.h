// The CPU's kernel for each kind of Step. Outputs are never empty.
#pragma once

#include <optional>
#include <span>

#include "graft/backends/attention/call.h"
#include "graft/backends/tensor_ref.h"
#include "graft/ir/graph.h"

namespace graft::cpu {

using Inputs = std::span<const TensorRef>;

struct BadIndex {
  int64_t index = 0;
  int64_t extent = 0;
};

void Copy(const TensorRef& input, const TensorRef& output);
void Count(int64_t first, const TensorRef& output);
void CastElements(const TensorRef& input, const TensorRef& output);
void Apply(Fn fn, Inputs inputs, const TensorRef& output);
std::optional<BadIndex> Pick(const Gather& op, Inputs inputs,
                             const TensorRef& output);

void ReduceRows(Reduction kind, const TensorRef& input,
                const TensorRef& output);
void SumUpRows(const TensorRef& input, const TensorRef& output);
void SoftmaxRows(const TensorRef& input, const TensorRef& output);

void Multiply(const TensorRef& left, const TensorRef& right,
              const TensorRef& output);

// Fused attention, in memory that is linear in the number of keys. Checks the
// key lengths before it writes anything.
std::optional<BadIndex> Attend(const attention::Call& call);

}  // namespace graft::cpu
