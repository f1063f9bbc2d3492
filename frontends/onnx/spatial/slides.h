// How a window moves over an image.
#pragma once

#include "graft/frontends/onnx/node_context.h"

namespace graft::onnx {

// Along one axis.
struct Slide {
  int64_t taps = 1;
  int64_t stride = 1;
  int64_t dilation = 1;
  Dim before;
  Dim after;
  Dim stops;
  Dim overhang;  // Past the padding, where ceil_mode adds a stop.

  // Whether the windows lie side by side.
  bool Tiles() const { return stride == taps && dilation == 1; }
  Dim Reach(const Dim& count) const {
    return (count - 1) * stride + Dim(taps - 1) * dilation + 1;
  }
};

using Slides = std::vector<Slide>;

// The strides, dilations and pads that the node states for an image of this
// shape, which has its batch and channels first. The stops are left open.
absl::StatusOr<Slides> StatedSlides(NodeContext& c, const Extents& kernel,
                                    const Shape& image);

// Likewise, with the stops, and with the pads that `auto_pad` asks for.
absl::StatusOr<Slides> ReadSlides(NodeContext& c, const Extents& kernel,
                                  const Shape& image);

absl::StatusOr<std::string> AutoPad(const NodeContext& c);

Shape Stops(const Slides& slides);

Value PadForSlide(NodeContext& c, Value x, int64_t axis, const Slide& s,
                  double fill);

}  // namespace graft::onnx
