// ONNX ops that combine or order the elements along axes.
#include <algorithm>
#include <limits>

#include "graft/frontends/onnx/data_axes.h"
#include "graft/frontends/onnx/formula.h"
#include "graft/frontends/onnx/running_ops.h"

namespace graft::onnx {
namespace {

// Reduces sorted axes to extent 1.
using Reducer = Value (*)(NodeContext& c, Value x, const Extents& axes);

Result ReduceOver(NodeContext& c, Reducer reduce, Extents axes) {
  const Value x = c.input(0);
  Shape shape = c.shape(x);
  GRAFT_ASSIGN_OR_RETURN(axes, ToAxes(axes, shape.size()));
  if (axes.empty() && !c.Flag("noop_with_empty_axes"))
    axes = AxesFrom(0, shape.size());
  std::sort(axes.begin(), axes.end());
  const Value result = reduce(c, x, axes);
  if (c.Int("keepdims", 1) != 0) return result;
  for (size_t i = axes.size(); i-- > 0;) shape.erase(shape.begin() + axes[i]);
  return c.builder().ReshapeTo(result, shape);
}

// Where the elements of a corner of a dense tensor are.
Formula OffsetsOfCorner(NodeContext& c, const Shape& corner,
                        const Shape& whole) {
  Formula offsets = Formula::OfSize(c, 0);
  for (const int64_t axis : AxesFrom(0, whole.size()))
    offsets = offsets * whole[axis] + c.Coordinate(corner, axis);
  return offsets.Reshaped({ElementCount(corner)});
}

// For axes that come from data: gathers a row for each element of the result.
Result ReduceOverData(NodeContext& c, Reducer reduce) {
  Builder& b = c.builder();
  const Shape shape = c.shape(c.input(0));
  GRAFT_ASSIGN_OR_RETURN(const DataAxes axes,
                         DataAxes::From(c, c.input(1), std::ssize(shape)));
  const Value sizes = c.SizeVector(shape);
  const Value one = b.Scalar(DType::kI64, 1);
  const Value left = b.Apply(Fn::kSelect, {axes.listed, one, sizes});
  Shape kept;
  for (const int64_t axis : AxesFrom(0, shape.size())) {
    b.Add(Measure{kept.emplace_back(c.solver().FreshFromOne(c.name()))},
          {c.Entry(left, 0, axis)});
  }
  GRAFT_ASSIGN_OR_RETURN(
      const Shape reduced,
      c.SizesOf(b.Apply(Fn::kSelect, {axes.listed, sizes, one}),
                Signs::kNotNegative));
  const Value places = c.WithAxis(OffsetsOfCorner(c, kept, shape), 1) +
                       OffsetsOfCorner(c, reduced, shape);
  const Value rows =
      b.Add(Gather{}, {b.ReshapeTo(c.input(0), {ElementCount(shape)}), places});
  if (c.Int("keepdims", 1) == 0) {
    GRAFT_ASSIGN_OR_RETURN(kept, axes.Without(c, shape));
  }
  return b.ReshapeTo(reduce(c, rows, {1}), kept);
}

Lowering Reducing(Reducer reduce) {
  return {1, [reduce](NodeContext& c) -> Result {
            if (c.has(1) && ElementCount(c.shape(c.input(1))) == 0)
              return ReduceOver(c, reduce, {});
            if (IsData(c, 1)) return ReduceOverData(c, reduce);
            GRAFT_ASSIGN_OR_RETURN(const Extents axes, c.Ints(1, "axes"));
            return ReduceOver(c, reduce, axes);
          }};
}

Lowering AlongOneAxis(Reducer reduce) {
  return {1, [reduce](NodeContext& c) {
            return ReduceOver(c, reduce, {c.Int("axis", 0)});
          }};
}

Lowering OverImage(Reducer reduce) {
  return {1, [reduce](NodeContext& c) {
            return reduce(c, c.input(0), AxesFrom(2, c.rank(c.input(0))));
          }};
}

template <Reduction Kind>
Value Plain(NodeContext& c, Value x, const Extents& axes) {
  if (c.dtype(x) != DType::kBool) return c.Reduced(x, Kind, axes);
  Builder& b = c.builder();
  return b.Apply(Fn::kGt, c.Reduced(b.CastTo(x, DType::kI8), Kind, axes), 0);
}

// Runs `Body` on floats of at least 32 bits.
template <Reducer Body>
Value InFloats(NodeContext& c, Value x, const Extents& axes) {
  Builder& b = c.builder();
  const Value wide =
      IsFloat(c.dtype(x)) ? c.Widened(x) : b.CastTo(x, DType::kF64);
  return b.CastTo(Body(c, wide, axes), c.dtype(x));
}

Value SumOfMagnitudes(NodeContext& c, Value x, const Extents& axes) {
  return c.Reduced(c.Apply(Fn::kAbs, {x}), Reduction::kSum, axes);
}

Value SumOfSquares(NodeContext& c, Value x, const Extents& axes) {
  const Value wide = c.Widened(x);
  return c.builder().CastTo(
      c.Reduced(c.Apply(Fn::kMul, {wide, wide}), Reduction::kSum, axes),
      c.dtype(x));
}

Value Length(NodeContext& c, Value x, const Extents& axes) {
  return c.Apply(Fn::kSqrt, {SumOfSquares(c, x, axes)});
}

Value LogSum(NodeContext& c, Value x, const Extents& axes) {
  return c.Apply(Fn::kLog, {c.Reduced(x, Reduction::kSum, axes)});
}

Value LogSumExp(NodeContext& c, Value x, const Extents& axes) {
  Builder& b = c.builder();
  const Value most = c.Reduced(x, Reduction::kMax, axes);
  const Value finite = b.Apply(Fn::kLt, b.Apply(Fn::kAbs, {most}),
                               std::numeric_limits<double>::infinity());
  const Value shift =
      b.Apply(Fn::kSelect, {finite, most, b.Scalar(c.dtype(x), 0)});
  const Value terms = b.Apply(Fn::kExp, {b.Apply(Fn::kSub, {x, shift})});
  return b.Apply(Fn::kAdd, {LogSum(c, terms, axes), shift});
}

// Multiplies halves of each axis until one entry is left.
Value ProductOf(NodeContext& c, Value given, const Extents& axes) {
  Builder& b = c.builder();
  Value x = c.Widened(given);
  for (const int64_t axis : axes) {
    const Dim extent = c.extent(x, axis);
    if (!extent.is_constant()) {
      x = c.Padded(x, axis, 1, 0, b.Scalar(c.dtype(x), 1));
      x = c.Part(RunningProduct(c, x, axis), axis, extent, 1);
      continue;
    }
    for (int64_t left = extent.offset(); left != 1 && b.status().ok();) {
      const int64_t half = std::max<int64_t>((left + 1) / 2, 1);
      x = c.Padded(x, axis, 0, 2 * half - left, b.Scalar(c.dtype(x), 1));
      x = b.Apply(Fn::kMul,
                  {c.Part(x, axis, 0, half), c.Part(x, axis, half, half)});
      left = half;
    }
  }
  return b.CastTo(x, c.dtype(given));
}

// In the opposite order, with no overflow.
Value Mirrored(NodeContext& c, Value x) {
  const Value negated = c.Apply(Fn::kNeg, {x});
  return IsFloat(c.dtype(x)) ? negated
                             : c.builder().Apply(Fn::kSub, negated, 1);
}

Value ArgMax(NodeContext& c, Value x, const Extents& axes) {
  if (!c.Flag("select_last_index"))
    return c.Reduced(x, Reduction::kArgMax, axes);
  const Value last = c.builder().Add(Size{c.extent(x, axes[0]) - 1});
  return c.Apply(Fn::kSub, {last, c.Reduced(c.Reversed(x, axes[0]),
                                            Reduction::kArgMax, axes)});
}

Value ArgMin(NodeContext& c, Value x, const Extents& axes) {
  return ArgMax(c, Mirrored(c, x), axes);
}

Result TopKOp(NodeContext& c) {
  const Value x = c.input(0);
  GRAFT_ASSIGN_OR_RETURN(const int64_t axis,
                         ToAxis(c.Int("axis", -1), c.rank(x)));
  GRAFT_ASSIGN_OR_RETURN(
      const Dim count,
      c.opset() < 10 ? Dim(c.Int("k", -1)) : c.OneSize(1, Signs::kNotNegative));
  const Value positions = c.builder().Add(
      TopK{axis, count}, {c.Int("largest", 1) != 0 ? x : Mirrored(c, x)});
  c.further_outputs() = {positions};
  return c.TakeAlong(x, positions, axis);
}

// Before opset 13, these ops work on all axes from `axis` on, by default 1.
Lowering OnRows(Value (*body)(NodeContext& c, Value x, int64_t axis)) {
  return {1, [body](NodeContext& c) -> Result {
            const Value x = c.input(0);
            const Shape shape = c.shape(x);
            const bool merges = c.opset() < 13;
            GRAFT_ASSIGN_OR_RETURN(
                const int64_t axis,
                ToAxis(c.Int("axis", merges ? 1 : -1), shape.size()));
            if (!merges) return body(c, x, axis);
            Shape rows(shape.begin(), shape.begin() + axis);
            rows.push_back(ElementCount({shape.begin() + axis, shape.end()}));
            Builder& b = c.builder();
            return b.ReshapeTo(body(c, b.ReshapeTo(x, rows), axis), shape);
          }};
}

Value SoftmaxOp(NodeContext& c, Value x, int64_t axis) {
  return c.builder().Add(Softmax{axis}, {x});
}

Value IsFirstGreatest(NodeContext& c, Value x, int64_t axis) {
  const Value best = c.Reduced(x, Reduction::kArgMax, {axis});
  return c.Apply(Fn::kEq, {c.Coordinate(c.shape(x), axis), best});
}

// The greatest element's 1 stays out of the sum, where it would swamp the rest.
Value LogSoftmax(NodeContext& c, Value x, int64_t axis) {
  const Value wide = c.Widened(x);
  const Value shifted =
      c.Apply(Fn::kSub, {wide, c.Reduced(wide, Reduction::kMax, {axis})});
  const Value others = c.Apply(
      Fn::kSelect,
      {IsFirstGreatest(c, wide, axis), shifted, c.Apply(Fn::kExp, {shifted})});
  const Value total = c.Log1p(c.Reduced(others, Reduction::kSum, {axis}));
  return c.builder().CastTo(c.Apply(Fn::kSub, {shifted, total}), c.dtype(x));
}

// The exponential of a LogSoftmax is a softmax, which recognition can read. The
// builder merges equal nodes, so lowering that again tells if it is one.
Result ExpOp(NodeContext& c) {
  const auto node = [&](Value value) {
    return c.builder().region().node(value);
  };
  const Value x = c.input(0);
  const Value power =
      node(x).Is<Cast>() && IsHalf(c.dtype(x)) ? node(x).operands[0] : x;
  if (node(power).Is(Fn::kSub) && node(node(power).operands[0]).Is(Fn::kSub)) {
    const std::vector<Value> shifted = node(node(power).operands[0]).operands;
    const Node greatest = node(shifted[1]);
    const auto* reduce = greatest.As<Reduce>();
    if (reduce != nullptr && greatest.operands[0] == shifted[0] &&
        IsFloat(c.dtype(power)) &&
        LogSoftmax(c, shifted[0], reduce->axis) == power)
      return c.builder().CastTo(
          c.builder().Add(Softmax{reduce->axis}, {shifted[0]}), c.dtype(x));
  }
  return c.Apply(Fn::kExp, {x});
}

Value Hardmax(NodeContext& c, Value x, int64_t axis) {
  return c.builder().CastTo(IsFirstGreatest(c, x, axis), c.dtype(x));
}

Result Standardise(NodeContext& c) {
  const Formula x = Formula::WideInput(c, 0);
  GRAFT_ASSIGN_OR_RETURN(Extents axes,
                         ToAxes(c.IntList("axes", {0, 2, 3}), c.rank(x)));
  if (axes.empty()) axes = AxesFrom(0, c.rank(x));
  std::sort(axes.begin(), axes.end());
  const Formula centred = x - c.Reduced(x, Reduction::kMean, axes);
  const Formula variance(c,
                         c.Reduced(centred * centred, Reduction::kMean, axes));
  const Formula y =
      centred / (variance.Apply(Fn::kSqrt) + c.Float("epsilon", 1e-9));
  return Value(y.As(c.dtype(c.input(0))));
}

// Of log-probabilities that have the classes on axis 1.
Result Loss(NodeContext& c, Value logs) {
  GRAFT_ASSIGN_OR_RETURN(const std::string reduction,
                         c.Choice("reduction", {"mean", "sum", "none"}));
  Shape shape = c.shape(logs);
  GRAFT_RETURN_IF_ERROR(ToAxis(1, shape.size()).status());
  shape.erase(shape.begin() + 1);
  const Formula given =
      Formula(c, c.Expect(c.input(1), shape, "the target")).As(DType::kI64);
  const Value counts =
      c.Has("ignore_index")
          ? Value(given.Apply(Fn::kNe, Dim(c.Int("ignore_index", 0))))
          : c.Filled({DType::kBool, shape}, 1);
  const Formula target = given.If(counts, 0);
  const Formula picked =
      Formula(c, c.TakeAlong(logs, c.WithAxis(target, 1), 1)).Entry(1, 0);
  const Formula weights =
      c.has(2) ? Formula::WideInput(c, 2).At(0, target) : picked.Like(1);
  const auto total = [&](Formula x) {
    return x.If(counts, 0).Reshaped({ElementCount(shape)}).Summed(0);
  };
  Formula loss = picked.Apply(Fn::kNeg) * weights;
  loss = reduction == "none" ? loss.If(counts, 0) : total(loss);
  if (reduction == "mean") loss = loss / total(weights);
  return Value(loss.As(c.dtype(c.input(0))));
}

Result CrossEntropy(NodeContext& c) {
  GRAFT_RETURN_IF_ERROR(ToAxis(1, c.rank(c.input(0))).status());
  const Value logs = LogSoftmax(c, c.Widened(c.input(0)), 1);
  c.further_outputs() = {c.builder().CastTo(logs, c.dtype(c.input(0)))};
  return Loss(c, logs);
}

}  // namespace

Lowerings ReductionLowerings() {
  return {
      {"ArgMax", AlongOneAxis(ArgMax)},
      {"ArgMin", AlongOneAxis(ArgMin)},
      {"Exp", {1, ExpOp}},
      {"GlobalAveragePool", OverImage(Plain<Reduction::kMean>)},
      {"GlobalMaxPool", OverImage(Plain<Reduction::kMax>)},
      {"Hardmax", OnRows(Hardmax)},
      {"LogSoftmax", OnRows(LogSoftmax)},
      {"MeanVarianceNormalization", {1, Standardise}},
      {"NegativeLogLikelihoodLoss",
       {2, [](NodeContext& c) { return Loss(c, c.Widened(c.input(0))); }}},
      {"ReduceL1", Reducing(SumOfMagnitudes)},
      {"ReduceL2", Reducing(InFloats<Length>)},
      {"ReduceLogSum", Reducing(InFloats<LogSum>)},
      {"ReduceLogSumExp", Reducing(InFloats<LogSumExp>)},
      {"ReduceMax", Reducing(Plain<Reduction::kMax>)},
      {"ReduceMean", Reducing(Plain<Reduction::kMean>)},
      {"ReduceMin", Reducing(Plain<Reduction::kMin>)},
      {"ReduceProd", Reducing(ProductOf)},
      {"ReduceSum", Reducing(Plain<Reduction::kSum>)},
      {"ReduceSumSquare", Reducing(SumOfSquares)},
      {"Softmax", OnRows(SoftmaxOp)},
      {"SoftmaxCrossEntropyLoss", {2, CrossEntropy}},
      {"TopK", {1, TopKOp}},
  };
}

}  // namespace graft::onnx
