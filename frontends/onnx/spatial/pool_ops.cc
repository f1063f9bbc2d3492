// ONNX ops that sum the elements in each window, or take the greatest.
#include <algorithm>
#include <limits>

#include "graft/frontends/onnx/formula.h"
#include "graft/frontends/onnx/spatial/slides.h"

namespace graft::onnx {
namespace {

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

absl::StatusOr<Slides> PoolSlides(NodeContext& c) {
  return ReadSlides(c, c.IntList("kernel_shape"), c.shape(c.input(0)));
}

Result AveragePool(NodeContext& c) {
  GRAFT_ASSIGN_OR_RETURN(const Slides slides, PoolSlides(c));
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
  GRAFT_ASSIGN_OR_RETURN(const Slides slides, PoolSlides(c));
  const Value x = c.input(0);
  const Pooled greatest =
      Pooling(c, Reduction::kMax)
          .Run({x, c.wants(1) ? Places(c, c.shape(x)) : Value{}}, slides);
  if (c.wants(1)) c.further_outputs() = {greatest.places};
  return greatest.values;
}

// The places count the elements of the whole result.
Result MaxUnpool(NodeContext& c) {
  const Formula x = Formula::Input(c, 0);
  Shape shape = x.shape();
  GRAFT_ASSIGN_OR_RETURN(const Slides slides,
                         StatedSlides(c, c.IntList("kernel_shape"), shape));
  for (size_t i = 0; i < slides.size(); ++i) {
    const Slide& s = slides[i];
    shape[2 + i] = s.Reach(shape[2 + i]) - s.before - s.after;
  }
  if (c.has(2)) {
    GRAFT_ASSIGN_OR_RETURN(shape, c.Sizes(2, Signs::kNotNegative));
  }
  const Shape flat = {ElementCount(x.shape())};
  const Formula places(c, c.Expect(c.input(1), x.shape(), "the indices"));
  const Value zeros = c.Filled({x.dtype(), {ElementCount(shape)}}, 0);
  return x
      .Like(c.builder().Add(Scatter{0},
                            {zeros, places.Reshaped(flat), x.Reshaped(flat)}))
      .Reshaped(shape);
}

// The p-norm of the input, given how to sum its elements.
Result PoolNorm(NodeContext& c, const std::function<Value(Value)>& sum) {
  const auto p = static_cast<double>(c.Int("p", 2));
  if (p < 1) return InvalidArgument("p is {}, not 1 or more", p);
  const Formula x = Formula::WideInput(c, 0);
  const Formula total =
      x.Like(sum(p == 2 ? x * x : x.Apply(Fn::kAbs).Apply(Fn::kPow, p)));
  return (p == 2 ? total.Apply(Fn::kSqrt) : total.Apply(Fn::kPow, 1 / p))
      .As(c.dtype(c.input(0)));
}

Result LpPool(NodeContext& c) {
  GRAFT_ASSIGN_OR_RETURN(const Slides slides, PoolSlides(c));
  return PoolNorm(c, [&](Value x) {
    return Pooling(c, Reduction::kSum).Run({x}, slides).values;
  });
}

Result GlobalLpPool(NodeContext& c) {
  return PoolNorm(c, [&](Value x) {
    return c.Reduced(x, Reduction::kSum, AxesFrom(2, c.rank(x)));
  });
}

// Its window moves over the channels.
Result LocalResponseNorm(NodeContext& c) {
  const Formula x = Formula::WideInput(c, 0);
  const Shape shape = x.shape();
  const int64_t size = c.Int("size", 0);
  if (!Range{1, kMaxSymbolValue}.Contains(size) || shape.size() < 2) {
    return InvalidArgument("a size of {} does not fit the channels of {}", size,
                           ToString(shape));
  }
  const Slide channels{.taps = size,
                       .before = (size - 1) / 2,
                       .after = size / 2,
                       .stops = shape[1]};
  const Value squares = (x * x).Reshaped(
      {shape[0], 1, shape[1], ElementCount({shape.begin() + 2, shape.end()})});
  const Formula sums =
      x.Like(Pooling(c, Reduction::kSum).Run({squares}, {channels}).values);
  const Formula base = sums.Reshaped(shape) * (c.Float("alpha", 1e-4) /
                                               static_cast<double>(size)) +
                       c.Float("bias", 1);
  return (x / base.Apply(Fn::kPow, c.Float("beta", 0.75)))
      .As(c.dtype(c.input(0)));
}

}  // namespace

Lowerings PoolLowerings() {
  return {
      {"AveragePool", {1, AveragePool}}, {"GlobalLpPool", {1, GlobalLpPool}},
      {"LRN", {1, LocalResponseNorm}},   {"LpPool", {1, LpPool}},
      {"MaxPool", {1, MaxPool}},         {"MaxUnpool", {2, MaxUnpool}},
  };
}

}  // namespace graft::onnx
