// ONNX ops that read an image between its pixels, at points that are data.
#include "graft/frontends/onnx/spatial/convolution.h"
#include "graft/frontends/onnx/spatial/sampler.h"

namespace graft::onnx {
namespace {

absl::StatusOr<Shape> Sides(const Shape& images) {
  if (images.size() < 3) {
    return InvalidArgument("{} is not [batch, channels, ...]",
                           ToString(images));
  }
  return Shape(images.begin() + 2, images.end());
}

absl::StatusOr<Sampler> GridSampler(NodeContext& c, const Shape& sides) {
  GRAFT_ASSIGN_OR_RETURN(
      const std::string name,
      c.Choice("mode", {"linear", "nearest", "cubic", "bilinear", "bicubic"}));
  GRAFT_ASSIGN_OR_RETURN(
      const std::string padding,
      c.Choice("padding_mode", {"zeros", "border", "reflection"}));
  Sampler::Mode mode = Sampler::Mode::kNearest;
  if (name.ends_with("linear")) mode = Sampler::Mode::kLinear;
  if (name.ends_with("cubic")) mode = Sampler::Mode::kCubic;
  if (mode != Sampler::Mode::kNearest && !IsFloat(c.dtype(c.input(0))))
    return Unimplemented("mode {} takes only floats", name);
  Sampler::Outside outside = c.Flag("align_corners")
                                 ? Sampler::Outside::kMirrorAtCentre
                                 : Sampler::Outside::kMirrorAtEdge;
  if (padding == "zeros") outside = Sampler::Outside::kZero;
  if (padding == "border") outside = Sampler::Outside::kBorder;
  return Sampler(c, Sampler::Pixels(Formula::WideInput(c, 0)), sides, mode,
                 outside);
}

Result GridSample(NodeContext& c) {
  GRAFT_ASSIGN_OR_RETURN(const Shape sides, Sides(c.shape(c.input(0))));
  GRAFT_ASSIGN_OR_RETURN(Sampler sampler, GridSampler(c, sides));
  const int64_t axes = std::ssize(sides);
  Shape shape = c.shape(c.input(1));
  shape.resize(axes + 2, 1);
  shape[0] = c.extent(c.input(0), 0);
  shape.back() = axes;
  const Formula grid(c, c.Widened(c.Expect(c.input(1), shape, "the grid")));
  shape.pop_back();
  std::vector<Formula> point;
  for (int64_t i = 0; i < axes; ++i) {
    const Formula at = grid.Entry(axes + 1, axes - 1 - i) + 1;
    point.push_back(c.Flag("align_corners") ? at / 2 * (sides[i] - 1)
                                            : (at * sides[i] - 1) / 2);
  }
  return sampler.Read(Formula::Along(c, shape, 0), point)
      .Moved(axes + 1, 1)
      .As(c.dtype(c.input(0)));
}

Result AffineGrid(NodeContext& c) {
  GRAFT_ASSIGN_OR_RETURN(const Shape images, c.Sizes(1, Signs::kNotNegative));
  GRAFT_ASSIGN_OR_RETURN(Shape grid, Sides(images));
  const int64_t axes = std::ssize(grid);
  grid.push_back(1);
  Shape thin(axes + 2, 1);
  thin[0] = images[0];
  thin.back() = axes;
  const Formula theta(
      c, c.Widened(c.Expect(c.input(0), {images[0], axes, axes + 1}, "theta")));
  Formula sum = theta.Entry(2, axes).Reshaped(thin);
  for (int64_t i = 0; i < axes; ++i) {
    const Formula at = Formula::Along(c, grid, i).As(theta.dtype()) * 2;
    const Formula unit =
        c.Flag("align_corners") ? at / Max(grid[i] - 1, 1) : (at + 1) / grid[i];
    sum = sum + (unit - 1) * theta.Entry(2, axes - 1 - i).Reshaped(thin);
  }
  return sum.As(c.dtype(c.input(0)));
}

// What one tap of a deformed window reads, as [images, channels, stops...].
// `offsets` is [images, sides, stops...].
Formula ReadTap(NodeContext& c, Sampler& sampler, const Formula& offsets,
                const Slides& slides, const Extents& tap) {
  Shape grid = Stops(slides);
  grid.insert(grid.begin(), offsets.extent(0));
  std::vector<Formula> point;
  for (int64_t i = 0; i < std::ssize(slides); ++i) {
    const Slide& s = slides[i];
    const Formula regular = Formula::Along(c, grid, 1 + i) * Dim(s.stride) +
                            (Dim(tap[i]) * s.dilation - s.before);
    point.push_back(offsets.Entry(1, i) + regular.As(offsets.dtype()));
  }
  return sampler.Read(Formula::Along(c, grid, 0), point)
      .Moved(std::ssize(grid), 1);
}

// One tap at a time, so that no window is held.
Result DeformConv(NodeContext& c) {
  GRAFT_ASSIGN_OR_RETURN(const Extents filter, WeightsShape(c));
  const Extents kernel(filter.begin() + 2, filter.end());
  Shape image = c.shape(c.input(0));
  GRAFT_ASSIGN_OR_RETURN(const Slides slides, ReadSlides(c, kernel, image));
  const int64_t groups = c.Int("group", 1);
  const Dim taps = Product(kernel);
  const Dim bands = c.Int("offset_group", 1);
  const Dim batch = image[0];
  const Dim channels = image[1] = Dim(filter[1]) * groups;
  const Shape stops = Stops(slides);
  const auto shaped = [&](Shape first) {
    first.insert(first.end(), stops.begin(), stops.end());
    return first;
  };
  const auto by_tap = [&](size_t input, const Dim& count, const char* role) {
    const Value given =
        c.Expect(c.input(input), shaped({batch, bands * taps * count}), role);
    return Formula(c, c.Widened(given))
        .Reshaped(shaped({batch * bands, taps, count}));
  };
  const Formula x(c, c.Widened(c.Expect(c.input(0), image, "the input")));
  image[0] = batch * bands;
  image[1] = FloorDiv(channels, bands);
  Sampler sampler(c, Sampler::Pixels(x.Reshaped(image)),
                  {image.begin() + 2, image.end()}, Sampler::Mode::kLinear,
                  Sampler::Outside::kZero);
  const Formula offsets = by_tap(2, std::ssize(kernel), "the offsets");
  const Formula weights = Formula::WideInput(c, 1).Reshaped(
      {groups, filter[0] / groups, filter[1], taps});
  Formula sum = x.Like(0);
  Extents tap(kernel.size());
  for (int64_t i = 0; i < taps.offset() && sum.valid();
       ++i, NextIndex(tap, kernel)) {
    Formula read = ReadTap(c, sampler, offsets.Entry(1, i), slides, tap);
    if (c.has(4)) read = read * by_tap(4, 1, "the mask").Entry(1, i);
    sum = sum + weights.Entry(3, i).Times(read.Reshaped(
                    {batch, groups, filter[1], ElementCount(stops)}));
  }
  const Value y =
      AddBias(c, sum.Reshaped(shaped({batch, filter[0]})), c.input(3));
  return c.builder().CastTo(y, c.dtype(c.input(0)));
}

}  // namespace

Lowerings SamplingLowerings() {
  return {
      {"AffineGrid", {2, AffineGrid}},
      {"DeformConv", {3, DeformConv}},
      {"GridSample", {2, GridSample}},
  };
}

}  // namespace graft::onnx
