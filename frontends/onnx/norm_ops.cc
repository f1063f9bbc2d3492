// ONNX's and ONNX Runtime's normalising ops. All compute in at least f32 and
// round once.
#include "graft/frontends/onnx/formula.h"
#include "graft/frontends/onnx/norms.h"

namespace graft::onnx {
namespace {

// The default of ONNX's ops, and that of ONNX Runtime's.
constexpr double kEpsilon = 1e-5;
constexpr double kFusedEpsilon = 1e-12;

enum class Centre : uint8_t { kMean, kZero };

struct Normalised {
  Value y;
  Value mean;
  Value variance;
  Value inverse;  // Of the deviation.
};

Value InverseDeviation(Builder& b, Value variance, double epsilon) {
  const Value deviation =
      b.Apply(Fn::kSqrt, {b.Apply(Fn::kAdd, variance, epsilon)});
  return b.Apply(Fn::kDiv, {b.Scalar(b.type(variance).dtype, 1), deviation});
}

Normalised Normalise(NodeContext& c, Value x, Centre centre,
                     const Extents& axes, double epsilon) {
  Builder& b = c.builder();
  Normalised n;
  x = c.Widened(x);
  if (centre == Centre::kMean) {
    n.mean = c.Reduced(x, Reduction::kMean, axes);
    x = b.Apply(Fn::kSub, {x, n.mean});
  }
  n.variance = c.Reduced(b.Apply(Fn::kMul, {x, x}), Reduction::kMean, axes);
  n.inverse = InverseDeviation(b, n.variance, epsilon);
  n.y = b.Apply(Fn::kMul, {x, n.inverse});
  if (!n.mean.valid()) n.mean = c.Filled(c.type(n.inverse), 0);
  return n;
}

// `shift` may be invalid.
Value Affine(NodeContext& c, Value y, Value gain, Value shift, DType result) {
  Builder& b = c.builder();
  y = c.Apply(Fn::kMul, {y, b.CastTo(gain, c.dtype(y))});
  if (shift.valid()) y = c.Apply(Fn::kAdd, {y, b.CastTo(shift, c.dtype(y))});
  return b.CastTo(y, result);
}

template <Centre Kind>
Result LayerNorm(NodeContext& c) {
  Builder& b = c.builder();
  const Value x = c.input(0);
  GRAFT_ASSIGN_OR_RETURN(const int64_t first,
                         ToAxis(c.Int("axis", -1), c.rank(x)));
  const Normalised n = Normalise(c, x, Kind, AxesFrom(first, c.rank(x)),
                                 c.Float("epsilon", kEpsilon));
  if (Kind == Centre::kMean)
    c.further_outputs().push_back(b.CastTo(n.mean, DType::kF32));
  c.further_outputs().push_back(b.CastTo(n.inverse, DType::kF32));
  return Affine(c, n.y, c.input(1), c.input(2),
                c.dtype(Kind == Centre::kMean ? x : c.input(1)));
}

template <Centre Kind>
Result SkipLayerNorm(NodeContext& c) {
  Builder& b = c.builder();
  const bool shifts = Kind == Centre::kMean;
  const DType dtype = c.dtype(c.input(0));
  Value sum = c.Apply(Fn::kAdd, {c.Widened(c.input(0)), c.Widened(c.input(1))});
  if (const Value bias = c.input(shifts ? 4 : 3); bias.valid())
    sum = c.Apply(Fn::kAdd, {sum, c.Widened(bias)});
  const Normalised n = Normalise(c, sum, Kind, {c.rank(sum) - 1},
                                 c.Float("epsilon", kFusedEpsilon));
  c.further_outputs() = {b.CastTo(n.mean, DType::kF32),
                         b.CastTo(n.inverse, DType::kF32),
                         b.CastTo(sum, dtype)};
  return Affine(c, n.y, c.input(2), shifts ? c.input(3) : Value{}, dtype);
}

Result EmbedLayerNorm(NodeContext& c) {
  Builder& b = c.builder();
  const Value ids = c.input(0);
  for (const size_t i : {2, 3, 5, 6}) {
    if (!c.has(i)) return InvalidArgument("input {} is missing", i);
  }
  if (c.has(1) != c.has(4))
    return InvalidArgument("segment ids and their table must come together");
  const Shape tokens = {c.extent(ids, 0), c.extent(ids, 1)};
  const auto look_up = [&](size_t table, Value rows) {
    return c.Widened(b.Add(Gather{}, {c.input(table), rows}));
  };
  Value sum = c.Apply(
      Fn::kAdd, {look_up(2, c.Expect(ids, tokens, "input_ids")),
                 look_up(3, c.has(8) ? c.input(8) : c.Coordinate(tokens, 1))});
  if (c.has(1)) sum = c.Apply(Fn::kAdd, {sum, look_up(4, c.input(1))});
  Value lengths = c.Filled({DType::kI32, {tokens[0]}}, 0);
  if (c.has(7)) {
    const Value kept =
        b.Apply(Fn::kEq, c.Expect(c.input(7), tokens, "the mask"), 1);
    lengths = c.Entry(
        c.Reduced(b.CastTo(kept, DType::kI32), Reduction::kSum, {1}), 1, 0);
  }
  const DType dtype = c.dtype(c.input(2));
  c.further_outputs() = {lengths, b.CastTo(sum, dtype)};
  const Normalised n =
      Normalise(c, sum, Centre::kMean, {2}, c.Float("epsilon", kFusedEpsilon));
  return Affine(c, n.y, c.input(5), c.input(6), dtype);
}

// Input `i`, a vector, along axis 1 of `x`.
Value PerChannel(NodeContext& c, size_t i, Value x) {
  Shape shape(std::max<int64_t>(c.rank(x) - 1, 1), 1);
  shape[0] = c.extent(x, 1);
  return c.builder().ReshapeTo(
      c.Expect(c.input(i), {shape[0]}, fmt::format("input {}", i)), shape);
}

Value ChannelAffine(NodeContext& c, Value y) {
  return Affine(c, y, PerChannel(c, 1, y), PerChannel(c, 2, y),
                c.dtype(c.input(0)));
}

Result InstanceNorm(NodeContext& c) {
  const Value x = c.input(0);
  return ChannelAffine(c, Normalise(c, x, Centre::kMean, AxesFrom(2, c.rank(x)),
                                    c.Float("epsilon", kEpsilon))
                              .y);
}

// `x` normalised in groups of channels, as [batch, groups, elements].
Result NormaliseGroups(NodeContext& c, Value x, int64_t groups) {
  const Shape shape = c.shape(x);
  if (shape.size() < 2 || groups <= 0 ||
      !c.solver().AssumeEqual(FloorDiv(shape[1], groups) * groups, shape[1])) {
    return InvalidArgument("{} groups do not divide the channels of {}", groups,
                           ToString(shape));
  }
  const Dim each = FloorDiv(shape[1], groups) *
                   ElementCount({shape.begin() + 2, shape.end()});
  return Normalise(c, c.builder().ReshapeTo(x, {shape[0], groups, each}),
                   Centre::kMean, {2}, c.Float("epsilon", kEpsilon))
      .y;
}

Result GroupNorm(NodeContext& c) {
  Builder& b = c.builder();
  const Shape shape = c.shape(c.input(0));
  GRAFT_ASSIGN_OR_RETURN(
      const Value y, NormaliseGroups(c, c.input(0), c.Int("num_groups", 0)));
  // Opset 18 has a gain for each group, and opset 21 one for each channel.
  return c.opset() < 21 ? b.ReshapeTo(ChannelAffine(c, y), shape)
                        : ChannelAffine(c, b.ReshapeTo(y, shape));
}

// ONNX Runtime's GroupNorm is this without the skip and the bias.
Result SkipGroupNorm(NodeContext& c) {
  const DType dtype = c.dtype(c.input(0));
  const int64_t last = c.rank(c.input(0)) - 1;
  const int64_t channels = c.Int("channels_last", 1) != 0 ? last : 1;
  Formula x = Formula::WideInput(c, 0).Moved(channels, 1);
  if (c.has(3)) {
    Formula skip = Formula::WideInput(c, 3);
    Shape shape = skip.shape();
    shape.resize(last + 1, 1);
    x = x +
        (c.rank(skip) == 2 ? skip.Reshaped(shape) : skip.Moved(channels, 1));
  }
  if (c.has(4)) x = x + c.Widened(PerChannel(c, 4, x));
  c.further_outputs() = {x.Moved(1, channels).As(dtype)};
  GRAFT_ASSIGN_OR_RETURN(const Value groups,
                         NormaliseGroups(c, x, c.Int("groups", 0)));
  Formula y =
      x.Like(Affine(c, x.Like(groups).Reshaped(x.shape()), PerChannel(c, 1, x),
                    PerChannel(c, 2, x), x.dtype()));
  if (c.Flag("activation")) y = y * y.Apply(Fn::kSigmoid);
  return y.Moved(1, channels).As(dtype);
}

Result BatchNorm(NodeContext& c) {
  Builder& b = c.builder();
  // Before opset 9, each element of an image may have statistics of its own.
  if (c.Int("spatial", 1) == 0 && c.rank(c.input(1)) > 1) {
    const auto wide = [&](size_t i) { return Formula::WideInput(c, i); };
    return Affine(
        c,
        (wide(0) - wide(3)) *
            InverseDeviation(b, wide(4), c.Float("epsilon", kEpsilon)),
        c.input(1), c.input(2), c.dtype(c.input(0)));
  }
  const Value x = c.Widened(c.input(0));
  const double epsilon = c.Float("epsilon", kEpsilon);
  const Value mean = b.CastTo(PerChannel(c, 3, x), c.dtype(x));
  const Value variance = b.CastTo(PerChannel(c, 4, x), c.dtype(x));
  if (!c.Flag("training_mode")) {
    return ChannelAffine(
        c, b.Apply(Fn::kMul, {b.Apply(Fn::kSub, {x, mean}),
                              InverseDeviation(b, variance, epsilon)}));
  }
  Extents axes = AxesFrom(2, c.rank(x));
  axes.insert(axes.begin(), 0);
  const Normalised n = Normalise(c, x, Centre::kMean, axes, epsilon);
  const double momentum = c.Float("momentum", 0.9);
  for (const auto& [running, seen] :
       {std::pair(mean, n.mean), {variance, n.variance}}) {
    const Value next =
        b.Apply(Fn::kAdd, {b.Apply(Fn::kMul, running, momentum),
                           b.Apply(Fn::kMul, seen, 1 - momentum)});
    c.further_outputs().push_back(
        b.CastTo(b.ReshapeTo(next, {c.extent(x, 1)}), c.dtype(c.input(3))));
  }
  return ChannelAffine(c, n.y);
}

Result LpNorm(NodeContext& c) {
  Builder& b = c.builder();
  const Value x = c.Widened(c.input(0));
  GRAFT_ASSIGN_OR_RETURN(const int64_t axis,
                         ToAxis(c.Int("axis", -1), c.rank(x)));
  const int64_t p = c.Int("p", 2);
  if (p != 1 && p != 2) return InvalidArgument("p is {}, not 1 or 2", p);
  Value norm =
      c.Reduced(p == 1 ? b.Apply(Fn::kAbs, {x}) : b.Apply(Fn::kMul, {x, x}),
                Reduction::kSum, {axis});
  if (p == 2) norm = b.Apply(Fn::kSqrt, {norm});
  return b.CastTo(b.Apply(Fn::kSelect, {b.Apply(Fn::kEq, norm, 0), norm,
                                        b.Apply(Fn::kDiv, {x, norm})}),
                  c.dtype(c.input(0)));
}

}  // namespace

Value RmsNorm(NodeContext& c, Value x, Value gain, double epsilon) {
  return Affine(c, Normalise(c, x, Centre::kZero, {c.rank(x) - 1}, epsilon).y,
                gain, {}, c.dtype(x));
}

Lowerings NormLowerings() {
  return {
      {"BatchNormalization", {5, BatchNorm}},
      {"GroupNormalization", {3, GroupNorm}},
      {"InstanceNormalization", {3, InstanceNorm}},
      {"LayerNormalization", {2, LayerNorm<Centre::kMean>}},
      {"LpNormalization", {1, LpNorm}},
      {"RMSNormalization", {2, LayerNorm<Centre::kZero>}},
      // ONNX Runtime's own, though it is in the default domain.
      {"SimplifiedLayerNormalization", {2, LayerNorm<Centre::kZero>}},
      {"com.microsoft.EmbedLayerNormalization", {1, EmbedLayerNorm}},
      {"com.microsoft.GroupNorm", {3, SkipGroupNorm}},
      {"com.microsoft.SkipGroupNorm", {4, SkipGroupNorm}},
      {"com.microsoft.SkipLayerNormalization",
       {3, SkipLayerNorm<Centre::kMean>}},
      {"com.microsoft.SkipSimplifiedLayerNormalization",
       {3, SkipLayerNorm<Centre::kZero>}},
  };
}

}  // namespace graft::onnx
