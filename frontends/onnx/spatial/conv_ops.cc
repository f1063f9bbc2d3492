// ONNX's Conv.
#include <algorithm>
#include <cmath>

#include "graft/frontends/onnx/spatial/convolution.h"

namespace graft::onnx {
namespace {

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

// A short filter for each channel of a sequence is a sum of shifted rows, which
// fuses with its neighbours. A decoder follows padded tokens only through
// windows, so it has no padding.
Value ConvolveChannels(NodeContext& c, Value x, const Slide& slide) {
  Builder& b = c.builder();
  const Shape column = {c.extent(x, 1), 1};
  const auto by_channel = [&](Value numbers) {
    return c.Widened(b.ReshapeTo(numbers, column));
  };
  Value sum;
  for (int64_t tap = 0; tap < slide.taps; ++tap) {
    const Value term = b.Apply(
        Fn::kMul, {c.Widened(c.Part(x, 2, tap * slide.dilation, slide.stops)),
                   by_channel(c.Part(c.input(1), 2, tap, 1))});
    sum = tap == 0 ? term : b.Apply(Fn::kAdd, {sum, term});
  }
  return b.CastTo(AddBias(c, sum, c.input(2)), c.dtype(x));
}

Result Conv(NodeContext& c) {
  constexpr int64_t kFewTaps = 8;
  GRAFT_ASSIGN_OR_RETURN(const Extents shape, WeightsShape(c));
  const Extents kernel(shape.begin() + 2, shape.end());
  Shape image = c.shape(c.input(0));
  GRAFT_ASSIGN_OR_RETURN(const Slides slides, ReadSlides(c, kernel, image));
  const int64_t groups = c.Int("group", 1);
  const int64_t depth = shape[1] * Product(kernel);
  const Filter filter{
      c.builder().ReshapeTo(c.input(1), {groups, shape[0] / groups, depth}),
      groups, shape[0], depth};
  image[1] = Dim(shape[1]) * groups;
  const Value x = c.Expect(c.input(0), image, "the input");
  if (slides.size() == 1 && shape[0] == groups && shape[1] == 1 &&
      slides[0].stride == 1 && slides[0].before == 0 && slides[0].after == 0 &&
      Range{1, kFewTaps}.Contains(shape[2]))
    return ConvolveChannels(c, x, slides[0]);
  return AddBias(c, Convolve(c, x, filter, slides), c.input(2));
}

}  // namespace

absl::StatusOr<Extents> WeightsShape(NodeContext& c) {
  const std::optional<Extents> shape = ConstantExtents(c.shape(c.input(1)));
  const int64_t groups = c.Int("group", 1);
  if (!shape || shape->size() < 3 || groups <= 0 ||
      shape->front() % groups != 0) {
    return InvalidArgument("the weights {} are not those of {} groups",
                           ToString(c.shape(c.input(1))), groups);
  }
  return *shape;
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

Value AddBias(NodeContext& c, Value y, Value bias) {
  if (!bias.valid() || !y.valid()) return y;
  Builder& b = c.builder();
  Shape by_channel(c.rank(y) - 1, 1);
  by_channel[0] = c.extent(y, 1);
  bias = b.CastTo(c.Expect(bias, {by_channel[0]}, "the bias"), c.dtype(y));
  return b.Apply(Fn::kAdd, {y, b.ReshapeTo(bias, by_channel)});
}

Lowerings ConvLowerings() { return {{"Conv", {2, Conv}}}; }

}  // namespace graft::onnx
