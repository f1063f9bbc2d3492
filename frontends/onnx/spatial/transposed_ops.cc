// ONNX ops that add a window to the image at each stop.
//
// Tap k of stop i lands at i * stride + k * dilation. Taps that are a period
// apart land on the same points, and make up one phase. Each phase is an
// ordinary sum over neighbouring stops, and the phases interleave.
#include <numeric>

#include "graft/frontends/onnx/formula.h"
#include "graft/frontends/onnx/spatial/convolution.h"
#include "graft/ir/support/text.h"

namespace graft::onnx {
namespace {

struct Phases {
  explicit Phases(const Slide& s)
      : count(s.stride / std::gcd(s.stride, s.dilation)),
        sum{.taps = (s.taps + count - 1) / count,
            .dilation = s.dilation / std::gcd(s.stride, s.dilation)} {
    sum.before = sum.after = sum.Reach(1) - 1;
    sum.stops = s.stops + sum.before;
  }

  int64_t count;
  Slide sum;  // Over the stops, with a phase's taps in reverse.
};

// One axis of the result. `x` has the phases of each stop side by side.
Formula Interleaved(NodeContext& c, Formula x, int64_t axis, const Slide& s) {
  const Phases phases(s);
  if (s.dilation != 1 && s.stride != 1) {
    Shape shape = x.shape();
    const Formula at = Formula::Along(c, shape, axis);
    const Formula places = at / Dim(phases.count) * Dim(s.stride) +
                           at % Dim(phases.count) * Dim(s.dilation);
    const Value everywhere = c.builder().Add(Broadcast{shape}, {places});
    if (!everywhere.valid()) return x;
    shape[axis] = phases.sum.stops * s.stride + Dim(phases.count) * s.dilation;
    x = x.Like(c.builder().Add(
        Scatter{axis}, {c.Filled({x.dtype(), shape}, 0), everywhere, x}));
  }
  const Dim end = s.Reach(s.stops) - s.after;
  return x.Like(
      c.Padded(x, axis, s.before * -1, end - x.extent(axis), x.Like(0)));
}

// The filter whose outputs are the phases of each output channel.
Filter PhaseFilter(NodeContext& c, const Extents& shape, const Slides& slides) {
  const int64_t groups = c.Int("group", 1);
  const int64_t axes = std::ssize(slides);
  Formula weights = Formula::Input(c, 1);
  Shape split = {Dim(shape[0]) * shape[1]};
  Extents order(1 + 2 * axes);
  Dim outputs = shape[1];
  Dim taps = 1;
  for (int64_t i = 0; i < axes; ++i) {
    const Phases phases(slides[i]);
    weights = weights.Resized(2 + i, phases.sum.taps * phases.count);
    split.insert(split.end(), {phases.sum.taps, phases.count});
    order[1 + i] = 2 + 2 * i;
    order[1 + axes + i] = 1 + 2 * i;
    outputs = outputs * phases.count;
    taps = taps * phases.sum.taps;
  }
  weights = weights.Reshaped(split).Permuted(order);
  for (int64_t i = 0; i < axes; ++i)
    weights = weights.Like(c.Reversed(weights, 1 + axes + i));
  const Dim depth = taps * (shape[0] / groups);
  return {weights.Reshaped({groups, shape[0] / groups, outputs, taps})
              .Moved(1, 2)
              .Reshaped({groups, outputs, depth}),
          groups, (outputs * groups).offset(), depth.offset()};
}

// The pads cut the result. `after` is negative where it grows instead.
absl::StatusOr<Slides> TransposedSlides(NodeContext& c, const Extents& kernel,
                                        const Shape& image) {
  GRAFT_ASSIGN_OR_RETURN(Slides slides, StatedSlides(c, kernel, image));
  GRAFT_ASSIGN_OR_RETURN(const std::string padding, AutoPad(c));
  const Extents extra = c.IntList("output_padding", Extents(slides.size()));
  Extents wanted = c.IntList("output_shape");
  if (wanted.size() == image.size())
    wanted.erase(wanted.begin(), wanted.begin() + 2);
  const auto is_size = [](int64_t x) { return Range{}.Contains(x); };
  if (extra.size() != slides.size() || !std::ranges::all_of(extra, is_size) ||
      (!wanted.empty() && wanted.size() != slides.size()) ||
      !std::ranges::all_of(wanted, is_size)) {
    return InvalidArgument(
        "output_padding [{}] and output_shape [{}] do not fit {}",
        Join(extra, ","), Join(wanted, ","), ToString(image));
  }
  for (size_t i = 0; i < slides.size(); ++i) {
    Slide& s = slides[i];
    s.stops = image[2 + i];
    c.solver().AssumePositive(s.stops);
    s.after = s.after - extra[i];
    if (wanted.empty() && !padding.starts_with("SAME")) continue;
    const Dim length = wanted.empty() ? s.stops * s.stride : Dim(wanted[i]);
    const Dim cut = Max(s.Reach(s.stops) + extra[i] - length, 0)
                        .Simplify(c.solver().ranges());
    s.before = FloorDiv(cut + (padding == "SAME_UPPER" ? 0 : 1), 2);
    s.after = s.Reach(s.stops) - s.before - length;
  }
  return slides;
}

Result ConvTranspose(NodeContext& c) {
  GRAFT_ASSIGN_OR_RETURN(const Extents shape, WeightsShape(c));
  Shape image = c.shape(c.input(0));
  GRAFT_ASSIGN_OR_RETURN(
      const Slides slides,
      TransposedSlides(c, {shape.begin() + 2, shape.end()}, image));
  image[1] = shape[0];
  const Value x = c.Expect(c.input(0), image, "the input");
  const Filter filter = PhaseFilter(c, shape, slides);
  GRAFT_RETURN_IF_ERROR(c.builder().status());
  const int64_t axes = std::ssize(slides);
  Slides sums;
  Shape split(2 + 2 * axes);
  Extents order = AxesFrom(0, split.size());
  split[0] = image[0];
  split[1] = image[1] = Dim(shape[1]) * filter.groups;
  for (int64_t i = 0; i < axes; ++i) {
    const Phases phases(slides[i]);
    sums.push_back(phases.sum);
    split[2 + i] = phases.count;
    split[2 + axes + i] = phases.sum.stops;
    order[2 + 2 * i] = 2 + axes + i;
    order[3 + 2 * i] = 2 + i;
    image[2 + i] = phases.sum.stops * phases.count;
  }
  Formula y = Formula(c, Convolve(c, x, filter, sums))
                  .Reshaped(split)
                  .Permuted(order)
                  .Reshaped(image);
  for (int64_t i = 0; i < axes; ++i) y = Interleaved(c, y, 2 + i, slides[i]);
  return AddBias(c, y, c.input(2));
}

// [rows, taps, stops] as [rows, length]. Each tap's stops are read a little
// earlier than the last one's, which lines up what lands on one point.
Formula Overlapped(NodeContext& c, const Formula& x, const Slide& s) {
  const Phases phases(s);
  const Dim rows = x.extent(0);
  const Dim taps = phases.sum.taps;
  const Dim stops = phases.sum.stops;
  const Dim pitch = stops + phases.sum.dilation;
  const Formula sums = x.Resized(1, taps * phases.count)
                           .Reshaped({rows, taps, phases.count, s.stops})
                           .Moved(2, 1)
                           .Resized(3, pitch)
                           .Reshaped({rows, phases.count, taps * pitch})
                           .Part(2, 0, taps * stops)
                           .Reshaped({rows, phases.count, taps, stops})
                           .Summed(2);
  return Interleaved(c, sums.Moved(1, 2).Reshaped({rows, stops * phases.count}),
                     1, s);
}

Result Col2Im(NodeContext& c) {
  GRAFT_ASSIGN_OR_RETURN(Shape image, c.Sizes(1, Signs::kNotNegative));
  GRAFT_ASSIGN_OR_RETURN(const Extents block, c.Ints(2));
  Formula x = Formula::WideInput(c, 0);
  Dim taps = ElementCount({block.begin(), block.end()});
  image.insert(image.begin(), {x.extent(0), FloorDiv(x.extent(1), taps)});
  GRAFT_ASSIGN_OR_RETURN(Slides slides, ReadSlides(c, block, image));
  Dim stops = ElementCount(Stops(slides));
  x = x.Like(c.Expect(x, {image[0], image[1] * taps, stops}, "the input"));
  // The axes that are done join the batch and the channels.
  Dim done = image[0] * image[1];
  for (int64_t i = 0; i < std::ssize(slides); ++i) {
    Slide& s = slides[i];
    s.after = s.Reach(s.stops) - s.before - image[2 + i];
    taps = FloorDiv(taps, s.taps);
    stops = ElementCount(Stops({slides.begin() + i + 1, slides.end()}));
    const Formula rows = x.Reshaped({done, s.taps, taps, s.stops, stops})
                             .Permuted({0, 2, 4, 1, 3})
                             .Reshaped({done * taps * stops, s.taps, s.stops});
    x = Overlapped(c, rows, s)
            .Reshaped({done, taps * stops, image[2 + i]})
            .Moved(2, 1);
    done = done * image[2 + i];
  }
  return x.Reshaped(image).As(c.dtype(c.input(0)));
}

}  // namespace

Lowerings TransposedLowerings() {
  return {{"Col2Im", {3, Col2Im}}, {"ConvTranspose", {2, ConvTranspose}}};
}

}  // namespace graft::onnx
