// What ONNX Runtime's attention ops share.
#pragma once

#include <array>

#include "graft/frontends/onnx/attention_parts.h"

namespace graft::onnx {

// Query, key and value.
using Projections = std::array<Value, 3>;

// In these ops, a scale of 0 asks for the default.
std::optional<double> GivenScale(const NodeContext& c);

Projections Unpack(NodeContext& c, Value packed, int64_t axis,
                   const std::array<Dim, 3>& lengths);

// `first` and the `count` - 1 positions after it along `axis`, with the batch
// on axis 0.
Value PositionsFrom(NodeContext& c, Value first, const Dim& count, int64_t rank,
                    int64_t axis);

// `cache` with the `added` tokens of each sequence from its `first` position
// on.
Value WriteTokens(NodeContext& c, Value cache, Value added, Value first);

// The Attention op from its first product on, which is `all`.
Result AttendToProjections(NodeContext& c, Value all);

}  // namespace graft::onnx
