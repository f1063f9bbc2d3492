// ONNX ops that pad an image, or slide a window over it.
#include <algorithm>
#include <cmath>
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

  // Whether the windows lie side by side.
  bool Tiles() const { return stride == taps && dilation == 1; }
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

Value PadForSlide(NodeContext& c, Value x, int64_t axis, const Slide& s,
                  double fill) {
  return c.Padded(x, axis, s.before, s.after + s.overhang,
                  c.builder().Scalar(c.dtype(x), fill));
}

// The weights of a convolution, as [groups, outputs, depth].
struct Filter {
  Value weights;
  int64_t groups = 1;
  int64_t outputs = 0;  // Of all groups.
  int64_t depth = 0;    // A group's channels times the taps.
};

// Windows that lie side by side, as patches do, are a change of layout.
Value ConvolvePatches(NodeContext& c, Value x, const Filter& filter,
                      const Slides& slides) {
  Builder& b = c.builder();
  Shape split = {c.extent(x, 0), c.extent(x, 1)};
  Extents order = AxesFrom(0, 2 + 2 * slides.size());
  for (int64_t i = 0; i < std::ssize(slides); ++i) {
    x = c.Part(x, 2 + i, 0, slides[i].stops * slides[i].taps);
    split.insert(split.end(), {slides[i].stops, slides[i].taps});
    order[2 + i] = 3 + 2 * i;
    order[2 + slides.size() + i] = 2 + 2 * i;
  }
  Shape result = Stops(slides);
  const Value patches = b.ReshapeTo(
      b.Permute(b.ReshapeTo(x, split), order),
      {split[0], filter.groups, filter.depth, ElementCount(result)});
  result.insert(result.begin(), {split[0], filter.outputs});
  return b.ReshapeTo(b.Add(MatMul{}, {filter.weights, patches}), result);
}

// The offsets of the points of a grid, whose neighbours are `steps` apart.
Value Offsets(NodeContext& c, const Shape& grid, const Shape& steps) {
  Builder& b = c.builder();
  Value sum;
  for (int64_t axis = 0; axis < std::ssize(grid); ++axis) {
    const Value along =
        b.Apply(Fn::kMul, {c.Coordinate(grid, axis), b.Add(Size{steps[axis]})});
    sum = axis == 0 ? along : b.Apply(Fn::kAdd, {sum, along});
  }
  return b.ReshapeTo(sum, {ElementCount(grid)});
}

// The windows of a convolution hold each element of the image many times, so
// they are gathered and multiplied in runs. A run has half as many
// elements as the image and the result, unless that would not fill a GPU.
// Returns the first window and the count of each. Late runs may be empty.
std::vector<std::pair<Dim, Dim>> CutIntoRuns(const Dim& windows,
                                             const Filter& filter,
                                             const Slides& slides,
                                             const SymbolRanges& ranges) {
  constexpr double kLeastElements = 1 << 22;
  constexpr int64_t kAlignment = 64;
  const double most_runs = windows.is_constant() ? 256 : 32;
  double taps = 1;
  double stride = 1;
  for (const Slide& s : slides) {
    taps *= static_cast<double>(s.taps);
    stride *= static_cast<double>(s.stride);
  }
  // All for one window. The index of a tap is as large as two elements.
  const double read =
      static_cast<double>(filter.groups) * static_cast<double>(filter.depth);
  const double gathered = read + 2 * taps;
  const double needed =
      read / taps * stride + static_cast<double>(filter.outputs);
  const auto count = static_cast<int64_t>(
      std::clamp(std::ceil(2 * gathered / needed), 1.0, most_runs));
  const auto least =
      static_cast<int64_t>(kLeastElements / gathered) / kAlignment;
  const Dim length =
      Max(FloorDiv(windows + count * kAlignment - 1, count * kAlignment),
          least) *
      kAlignment;
  std::vector<std::pair<Dim, Dim>> runs;
  Dim total;
  for (int64_t i = 0; i < count; ++i) {
    const Dim taken =
        Min(length, Max(windows - length * i, 0)).Simplify(ranges);
    if (i > 0 && taken == 0) break;
    runs.emplace_back(Min(length * i, windows).Simplify(ranges), taken);
    total = total + taken;
  }
  if (!total.valid()) return {{0, windows}};
  return runs;
}

// `x` has its channels first, and then its batch.
Value ConvolveWindows(NodeContext& c, Value x, const Filter& filter,
                      const Slides& slides) {
  Builder& b = c.builder();
  Shape grid = Stops(slides);
  grid.insert(grid.begin(), c.extent(x, 1));
  Shape kernel(slides.size());
  Shape between_taps(slides.size());
  Shape between_stops(grid.size());
  Dim pitch = 1;
  for (int64_t i = std::ssize(slides) - 1; i >= 0; --i) {
    kernel[i] = slides[i].taps;
    between_taps[i] = pitch * slides[i].dilation;
    between_stops[1 + i] = pitch * slides[i].stride;
    pitch = pitch * c.extent(x, 2 + i);
  }
  between_stops[0] = pitch;
  const Value image = b.ReshapeTo(x, {c.extent(x, 0), grid[0] * pitch});
  const Value taps = c.WithAxis(Offsets(c, kernel, between_taps), 1);
  const Value corners = Offsets(c, grid, between_stops);
  const Dim total = ElementCount(grid);
  std::vector<Value> products;
  for (const auto& [first, count] :
       CutIntoRuns(total, filter, slides, c.solver().ranges())) {
    const Value places =
        b.Apply(Fn::kAdd, {taps, b.Add(Slice{0, first, count}, {corners})});
    const Value windows = b.ReshapeTo(b.Add(Gather{1}, {image, places}),
                                      {filter.groups, filter.depth, count});
    products.push_back(b.Add(MatMul{}, {filter.weights, windows}));
  }
  grid.insert(grid.begin(), filter.outputs);
  return b.ReshapeTo(b.Add(Slice{2, 0, total}, {b.Add(Concat{2}, products)}),
                     grid);
}

Value Convolve(NodeContext& c, Value x, const Filter& filter,
               const Slides& slides) {
  Builder& b = c.builder();
  const bool tiles = std::ranges::all_of(slides, &Slide::Tiles);
  Extents order = AxesFrom(0, 2 + slides.size());
  if (!tiles) std::swap(order[0], order[1]);
  x = b.Permute(x, order);
  for (int64_t i = 0; i < std::ssize(slides); ++i)
    x = PadForSlide(c, x, 2 + i, slides[i], 0);
  return tiles ? ConvolvePatches(c, x, filter, slides)
               : b.Permute(ConvolveWindows(c, x, filter, slides), order);
}

Result Conv(NodeContext& c) {
  Builder& b = c.builder();
  const std::optional<Extents> shape = ConstantExtents(c.shape(c.input(1)));
  const int64_t groups = c.Int("group", 1);
  if (!shape || shape->size() < 3 || groups <= 0 ||
      shape->front() % groups != 0) {
    return InvalidArgument("the weights {} are not those of {} groups",
                           ToString(c.shape(c.input(1))), groups);
  }
  const Extents kernel(shape->begin() + 2, shape->end());
  GRAFT_ASSIGN_OR_RETURN(const Slides slides, ReadSlides(c, kernel));
  const int64_t outputs = shape->front();
  const int64_t depth = (*shape)[1] * Product(kernel);
  const Filter filter{
      b.ReshapeTo(c.input(1), {groups, outputs / groups, depth}), groups,
      outputs, depth};
  Shape image = c.shape(c.input(0));
  image[1] = Dim((*shape)[1]) * groups;
  const Value y =
      Convolve(c, c.Expect(c.input(0), image, "the input"), filter, slides);
  if (!c.has(2)) return y;
  Shape by_channel(1 + slides.size(), 1);
  by_channel[0] = outputs;
  return b.Apply(Fn::kAdd,
                 {y, b.ReshapeTo(c.Expect(c.input(2), {outputs}, "the bias"),
                                 by_channel)});
}

// What is pooled: some values and, if they are wanted, their places.
struct Pooled {
  Value values;
  Value places;
};

// Pools one axis after the other, and builds no window.
class Pooling {
 public:
  // `kind` is kSum or kMax.
  Pooling(NodeContext& c, Reduction kind)
      : c_(c), b_(c.builder()), kind_(kind) {}

  // The last axis goes first, so that ties go to the first place of a window.
  Pooled Run(Pooled x, const Slides& slides) {
    const double padding =
        kind_ == Reduction::kSum ? 0 : -std::numeric_limits<double>::infinity();
    for (int64_t i = std::ssize(slides) - 1; i >= 0; --i) {
      axis_ = 2 + i;
      x.values = PadForSlide(c_, x.values, axis_, slides[i], padding);
      if (x.places.valid())
        x.places = PadForSlide(c_, x.places, axis_, slides[i], -1);
      x = Along(x, slides[i]);
    }
    return x;
  }

 private:
  // Up to here, each tap is a pass over the result.
  static constexpr int64_t kFewTaps = 8;

  Pooled Along(const Pooled& x, const Slide& s) {
    const auto tap = [&](int64_t i) {
      return Part(x, {axis_, Dim(i) * s.dilation, s.stops, s.stride});
    };
    if (s.taps <= kFewTaps) {
      Pooled result = tap(0);
      for (int64_t i = 1; i < s.taps; ++i) result = Combine(result, tap(i));
      return result;
    }
    if (s.dilation == 1 && (s.Tiles() || s.stops == 1) && !x.places.valid()) {
      Shape split = c_.shape(x.values);
      split.resize(std::max<size_t>(split.size(), axis_ + 1));
      split[axis_] = s.stops;
      split.insert(split.begin() + axis_ + 1, s.taps);
      const Value tiles =
          b_.ReshapeTo(c_.Part(x.values, axis_, 0, s.stops * s.taps), split);
      return {c_.Entry(c_.Reduced(tiles, kind_, {axis_ + 1}), axis_ + 1, 0)};
    }
    // Half as many taps, on pairs of neighbours.
    Slide half = s;
    half.taps = s.taps / 2;
    half.dilation = s.dilation * 2;
    const Dim pairs = half.Reach(s.stops);
    const Pooled even = Along(Combine(Part(x, {axis_, 0, pairs}),
                                      Part(x, {axis_, s.dilation, pairs})),
                              half);
    return s.taps % 2 == 0 ? even : Combine(even, tap(s.taps - 1));
  }

  Pooled Part(const Pooled& x, const Slice& slice) {
    return {b_.Add(slice, {x.values}),
            x.places.valid() ? b_.Add(slice, {x.places}) : Value{}};
  }

  Pooled Combine(const Pooled& first, const Pooled& second) {
    const std::vector<Value> both = {first.values, second.values};
    const Value values =
        b_.Apply(kind_ == Reduction::kSum ? Fn::kAdd : Fn::kMax, both);
    if (!first.places.valid()) return {values};
    // NaN is the greatest, and padding loses even to the least value.
    const Value holds =
        b_.Apply(Fn::kOr, {b_.Apply(Fn::kGe, both),
                           b_.Apply(Fn::kNe, {first.values, first.values})});
    const Value wins =
        b_.Apply(Fn::kAnd, {holds, b_.Apply(Fn::kGe, first.places, 0)});
    return {values, b_.Apply(Fn::kSelect, {wins, first.places, second.places})};
  }

  NodeContext& c_;
  Builder& b_;
  Reduction kind_;
  int64_t axis_ = 0;
};

Result AveragePool(NodeContext& c) {
  GRAFT_ASSIGN_OR_RETURN(const Slides slides,
                         ReadSlides(c, c.IntList("kernel_shape")));
  const Value x = c.Widened(c.input(0));
  Type plane = c.type(x);
  plane.shape[0] = plane.shape[1] = 1;
  Slides counted = slides;
  for (size_t i = 0; i < slides.size() && c.Flag("count_include_pad"); ++i) {
    plane.shape[2 + i] = plane.shape[2 + i] +
                         std::exchange(counted[i].before, 0) +
                         std::exchange(counted[i].after, 0);
  }
  Pooling sum(c, Reduction::kSum);
  const Value counts = sum.Run({c.Filled(plane, 1)}, counted).values;
  return c.builder().CastTo(
      c.Apply(Fn::kDiv, {sum.Run({x}, slides).values, counts}),
      c.dtype(c.input(0)));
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
  const Value x = c.input(0);
  const Pooled greatest =
      Pooling(c, Reduction::kMax)
          .Run({x, c.wants(1) ? Places(c, c.shape(x)) : Value{}}, slides);
  if (c.wants(1)) c.further_outputs() = {greatest.places};
  return greatest.values;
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
