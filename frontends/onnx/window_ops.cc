// ONNX ops that pad an image, or slide a window over it.
#include <algorithm>
#include <limits>

#include "graft/frontends/onnx/node_context.h"
#include "graft/ir/support/text.h"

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
  GRAFT_ASSIGN_OR_RETURN(const Shape pads, c.Sizes(1));
  GRAFT_ASSIGN_OR_RETURN(Extents axes,
                         c.has(3) ? c.Ints(3) : AxesFrom(0, c.rank(x)));
  GRAFT_ASSIGN_OR_RETURN(axes, ToAxes(axes, c.rank(x)));
  if (pads.size() != 2 * axes.size())
    return InvalidArgument("has {} pads for {} axes", pads.size(), axes.size());
  const Value fill = c.has(2) && ElementCount(c.shape(c.input(2))) != 0
                         ? b.ReshapeTo(c.input(2), {})
                         : b.Scalar(c.dtype(x), 0);
  for (size_t i = 0; i < axes.size(); ++i) {
    const Dim& after = pads[axes.size() + i];
    if (pads[i] == 0 && after == 0) continue;
    x = mode == "constant" ? c.Padded(x, axes[i], pads[i], after, fill)
                           : PadFromWithin(c, x, axes[i], pads[i], after, mode);
  }
  return x;
}

// How a window moves along one axis.
struct Slide {
  int64_t taps = 1;
  int64_t stride = 1;
  int64_t dilation = 1;
  Dim before;
  Dim after;
  Dim stops;
  Dim overhang;  // Past the padding, where ceil_mode adds a stop.

  Dim Reach(const Dim& count) const {
    return (count - 1) * stride + Dim(taps - 1) * dilation + 1;
  }
};

using Slides = std::vector<Slide>;

void Place(NodeContext& c, Slide& s, const Dim& extent,
           std::string_view padding) {
  const SymbolRanges& ranges = c.solver().ranges();
  if (padding.starts_with("SAME")) {
    s.stops = FloorDiv(extent + s.stride - 1, s.stride);
    const Dim total = Max(s.Reach(s.stops) - extent, 0).Simplify(ranges);
    s.before = FloorDiv(total + (padding == "SAME_LOWER" ? 1 : 0), 2);
    s.after = total - s.before;
    return;
  }
  const Dim padded = extent + s.before + s.after;
  s.stops = FloorDiv(padded - s.Reach(1), s.stride) + 1;
  if (!c.Flag("ceil_mode")) return;
  // No window starts in the padding at the end.
  s.stops = Min(FloorDiv(padded - s.Reach(1) + s.stride - 1, s.stride),
                FloorDiv(extent + s.before - 1, s.stride))
                .Simplify(ranges) +
            1;
  s.overhang = Max(s.Reach(s.stops) - padded, 0).Simplify(ranges);
}

absl::StatusOr<Slides> ReadSlides(NodeContext& c, const Extents& kernel) {
  const Shape shape = c.shape(c.input(0));
  const size_t count = kernel.size();
  GRAFT_ASSIGN_OR_RETURN(
      const std::string padding,
      c.Choice("auto_pad", {"NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"}));
  const Extents strides = c.IntList("strides", Extents(count, 1));
  const Extents dilations = c.IntList("dilations", Extents(count, 1));
  const Extents pads = padding == "NOTSET"
                           ? c.IntList("pads", Extents(2 * count))
                           : Extents(2 * count);
  const auto valid = [](const Extents& list, size_t size, int64_t least) {
    return list.size() == size &&
           std::all_of(list.begin(), list.end(), [&](int64_t x) {
             return Range{least, kMaxSymbolValue}.Contains(x);
           });
  };
  if (count == 0 || shape.size() != count + 2 || !valid(kernel, count, 1) ||
      !valid(strides, count, 1) || !valid(dilations, count, 1) ||
      !valid(pads, 2 * count, 0)) {
    return InvalidArgument(
        "kernel [{}], strides [{}], dilations [{}] and pads [{}] do not fit {}",
        Join(kernel, ","), Join(strides, ","), Join(dilations, ","),
        Join(pads, ","), ToString(shape));
  }
  Slides slides;
  for (size_t i = 0; i < count; ++i) {
    slides.push_back(
        {kernel[i], strides[i], dilations[i], pads[i], pads[count + i]});
    Place(c, slides.back(), shape[2 + i], padding);
    c.solver().AssumePositive(slides.back().stops);
  }
  return slides;
}

Shape Stops(const Slides& slides) {
  Shape stops;
  for (const Slide& slide : slides) stops.push_back(slide.stops);
  return stops;
}

// [batch, channels, stops...].
Value AsImage(NodeContext& c, Value x, const Dim& channels,
              const Slides& slides) {
  Shape shape = Stops(slides);
  shape.insert(shape.begin(), {c.extent(x, 0), channels});
  return c.builder().ReshapeTo(x, shape);
}

// Windows that lie side by side, as patches do, are a change of layout.
Value Patches(NodeContext& c, Value x, const Slides& slides) {
  Shape split = {c.extent(x, 0), c.extent(x, 1)};
  Extents order = AxesFrom(0, 2 + 2 * slides.size());
  for (int64_t i = 0; i < std::ssize(slides); ++i) {
    x = c.Part(x, 2 + i, 0, slides[i].stops * slides[i].taps);
    split.insert(split.end(), {slides[i].stops, slides[i].taps});
    order[2 + i] = 3 + 2 * i;
    order[2 + slides.size() + i] = 2 + 2 * i;
  }
  return c.builder().Permute(c.builder().ReshapeTo(x, split), order);
}

// [batch, channels, taps, stops], with the axes of the image merged in each.
Value Windows(NodeContext& c, Value x, const Slides& slides, double padding,
              double overhang) {
  Builder& b = c.builder();
  const int64_t count = std::ssize(slides);
  Shape grid = Stops(slides);
  Dim taps = 1;
  bool tiles = true;
  for (int64_t i = 0; i < count; ++i) {
    const Slide& s = slides[i];
    x = c.Padded(x, 2 + i, s.before, s.after, b.Scalar(c.dtype(x), padding));
    x = c.Padded(x, 2 + i, 0, s.overhang, b.Scalar(c.dtype(x), overhang));
    grid.insert(grid.begin() + i, s.taps);
    taps = taps * s.taps;
    tiles = tiles && s.stride == s.taps && s.dilation == 1;
  }
  std::vector<Value> operands = {x};
  for (int64_t i = 0; i < count && !tiles; ++i) {
    const auto steps = [&](int64_t axis, int64_t size) {
      return b.Apply(Fn::kMul, {c.Coordinate(grid, axis), b.Add(Size{size})});
    };
    operands.push_back(b.Apply(Fn::kAdd, {steps(i, slides[i].dilation),
                                          steps(count + i, slides[i].stride)}));
  }
  return b.ReshapeTo(
      tiles ? Patches(c, x, slides) : b.Add(Gather{2}, operands),
      {c.extent(x, 0), c.extent(x, 1), taps, ElementCount(Stops(slides))});
}

Result Conv(NodeContext& c) {
  Builder& b = c.builder();
  const std::optional<Extents> filter = ConstantExtents(c.shape(c.input(1)));
  const int64_t groups = c.Int("group", 1);
  if (!filter || filter->size() < 3 || groups <= 0 ||
      filter->front() % groups != 0) {
    return InvalidArgument("the weights {} are not those of {} groups",
                           ToString(c.shape(c.input(1))), groups);
  }
  const Extents kernel(filter->begin() + 2, filter->end());
  GRAFT_ASSIGN_OR_RETURN(const Slides slides, ReadSlides(c, kernel));
  const int64_t outputs = filter->front();
  const int64_t depth = (*filter)[1] * Product(kernel);
  Shape image = c.shape(c.input(0));
  image[1] = Dim((*filter)[1]) * groups;
  const Value windows =
      Windows(c, c.Expect(c.input(0), image, "the input"), slides, 0, 0);
  const Dim stops = ElementCount(Stops(slides));
  Value y = b.Add(MatMul{},
                  {b.ReshapeTo(c.input(1), {groups, outputs / groups, depth}),
                   b.ReshapeTo(windows, {image[0], groups, depth, stops})});
  if (c.has(2)) {
    const Value bias = c.Expect(c.input(2), {outputs}, "the bias");
    y = b.Apply(Fn::kAdd,
                {y, b.ReshapeTo(bias, {groups, outputs / groups, 1})});
  }
  return AsImage(c, y, outputs, slides);
}

Result AveragePool(NodeContext& c) {
  GRAFT_ASSIGN_OR_RETURN(const Slides slides,
                         ReadSlides(c, c.IntList("kernel_shape")));
  const Value x = c.Widened(c.input(0));
  const auto sums = [&](Value image, double padding) {
    return c.Reduced(Windows(c, image, slides, padding, 0), Reduction::kSum,
                     {2});
  };
  Type plane = c.type(x);
  plane.shape[0] = plane.shape[1] = 1;
  const Value counts =
      sums(c.Filled(plane, 1), c.Flag("count_include_pad") ? 1 : 0);
  const Value means = c.Apply(Fn::kDiv, {sums(x, 0), counts});
  return AsImage(c, c.builder().CastTo(means, c.dtype(c.input(0))),
                 c.extent(x, 1), slides);
}

// Each element's place in memory, with the image's axes in `storage_order`.
Value Places(NodeContext& c, Shape shape) {
  Builder& b = c.builder();
  Extents order = AxesFrom(0, shape.size());
  if (c.Flag("storage_order")) {
    std::reverse(shape.begin() + 2, shape.end());
    std::reverse(order.begin() + 2, order.end());
  }
  return b.Permute(b.ReshapeTo(b.Add(Iota{ElementCount(shape)}), shape), order);
}

Result MaxPool(NodeContext& c) {
  GRAFT_ASSIGN_OR_RETURN(const Slides slides,
                         ReadSlides(c, c.IntList("kernel_shape")));
  constexpr double kLeast = -std::numeric_limits<double>::infinity();
  const Value x = c.input(0);
  const Value windows = Windows(c, x, slides, kLeast, kLeast);
  if (c.wants(1)) {
    const Value best = c.Reduced(windows, Reduction::kArgMax, {2});
    const Value places = Windows(c, Places(c, c.shape(x)), slides, -1, -1);
    // A window of the least values has its first in the padding.
    const Value found = c.TakeAlong(places, best, 2);
    const Value inside =
        c.Apply(Fn::kSelect, {c.builder().Apply(Fn::kGe, found, 0), found,
                              c.Reduced(places, Reduction::kMax, {2})});
    c.further_outputs() = {AsImage(c, inside, c.extent(x, 1), slides)};
  }
  return AsImage(c, c.Reduced(windows, Reduction::kMax, {2}), c.extent(x, 1),
                 slides);
}

}  // namespace

Lowerings WindowLowerings() {
  return {
      {"AveragePool", {1, AveragePool}},
      {"Conv", {2, Conv}},
      {"MaxPool", {1, MaxPool}},
      {"Pad", {2, Pad}},
  };
}

}  // namespace graft::onnx
