// ONNX's Pad.
#include "graft/frontends/onnx/node_context.h"

namespace graft::onnx {
namespace {

// Pads with the axis's own entries.
Value PadFromWithin(NodeContext& c, Value x, int64_t axis, const Dim& before,
                    const Dim& after, std::string_view mode) {
  Builder& b = c.builder();
  const SymbolRanges& ranges = c.solver().ranges();
  const Dim total = c.extent(x, axis) + before + after;
  x = c.Padded(x, axis, Min(before, 0).Simplify(ranges),
               Min(after, 0).Simplify(ranges), b.Scalar(c.dtype(x), 0));
  const Dim extent = c.extent(x, axis);
  const auto size = [&](const Dim& dim) { return b.Add(Size{dim}); };
  Value at = b.Apply(Fn::kSub, {b.Add(Iota{total}), size(Max(before, 0))});
  if (mode == "edge") {
    at = b.Apply(Fn::kMin, {b.Apply(Fn::kMax, at, 0), size(extent - 1)});
  } else if (mode == "wrap") {
    at = c.Modulo(at, size(extent));
  } else {
    const Value period = size(extent * 2 - 2);
    at = c.Modulo(at, period);
    at = b.Apply(Fn::kMin, {at, b.Apply(Fn::kSub, {period, at})});
  }
  return b.Add(Gather{axis}, {x, at});
}

Result Pad(NodeContext& c) {
  Builder& b = c.builder();
  Value x = c.input(0);
  GRAFT_ASSIGN_OR_RETURN(
      const std::string mode,
      c.Choice("mode", {"constant", "reflect", "edge", "wrap"}));
  // Before opset 11, the pads and the value are attributes.
  const Extents stated = c.IntList("pads");
  GRAFT_ASSIGN_OR_RETURN(
      const Shape pads,
      c.has(1) ? c.Sizes(1) : Shape(stated.begin(), stated.end()));
  GRAFT_ASSIGN_OR_RETURN(Extents axes,
                         c.has(3) ? c.Ints(3) : AxesFrom(0, c.rank(x)));
  GRAFT_ASSIGN_OR_RETURN(axes, ToAxes(axes, c.rank(x)));
  if (pads.size() != 2 * axes.size())
    return InvalidArgument("has {} pads for {} axes", pads.size(), axes.size());
  const Value fill = c.has(2) && ElementCount(c.shape(c.input(2))) != 0
                         ? b.ReshapeTo(c.input(2), {})
                         : b.Scalar(c.dtype(x), c.Float("value", 0));
  for (size_t i = 0; i < axes.size(); ++i) {
    const Dim& after = pads[axes.size() + i];
    if (pads[i] == 0 && after == 0) continue;
    x = mode == "constant" ? c.Padded(x, axes[i], pads[i], after, fill)
                           : PadFromWithin(c, x, axes[i], pads[i], after, mode);
  }
  return x;
}

}  // namespace

Lowerings PadLowerings() { return {{"Pad", {1, Pad}}}; }

}  // namespace graft::onnx
