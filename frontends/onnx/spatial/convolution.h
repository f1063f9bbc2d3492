// What the kinds of convolution share.
#pragma once

#include "graft/frontends/onnx/spatial/slides.h"

namespace graft::onnx {

// The weights of a convolution, as [groups, outputs, depth].
struct Filter {
  Value weights;
  int64_t groups = 1;
  int64_t outputs = 0;  // Of all groups.
  int64_t depth = 0;    // A group's channels times the taps.
};

// The shape of input 1, whose first extent the node's groups must divide.
absl::StatusOr<Extents> WeightsShape(NodeContext& c);

// `x` is [batch, channels, ...].
Value Convolve(NodeContext& c, Value x, const Filter& filter,
               const Slides& slides);

// `bias` has a number for each channel of `y`, or is invalid.
Value AddBias(NodeContext& c, Value y, Value bias);

}  // namespace graft::onnx
