// ONNX ops that pick or place elements by position.
#include <numeric>

#include "graft/frontends/onnx/data_axes.h"
#include "graft/frontends/onnx/formula.h"

namespace graft::onnx {
namespace {

// A bound of Slice, counted from the front and clamped to [low, high].
Dim SliceBound(NodeContext& c, Dim bound, const Dim& extent, const Dim& low,
               const Dim& high) {
  if (bound.is_constant()) {
    // Exporters write "to the end" as a huge number, which no extent reaches.
    const int64_t most =
        extent.is_constant() ? extent.offset() : kMaxSymbolValue;
    if (bound.offset() > most) return high;
    if (bound.offset() < -most - 1) return low;
  }
  const SymbolRanges& ranges = c.solver().ranges();
  if (!ProveLessEqual(0, bound, ranges)) {
    if (c.solver().AssumeAtLeast(bound * -1, 1)) {
      bound = bound + extent;
    } else if (!c.solver().AssumeAtLeast(bound, 0)) {
      // The factor is 1 where the bound is negative, and else 0.
      bound = bound + Min(Max(bound * -1, 0), 1) * extent;
    }
  }
  return c.solver().Unclamped(Min(Max(bound, low), high).Simplify(ranges));
}

Result SliceAxis(NodeContext& c, Value x, int64_t axis, const Dim& from,
                 const Dim& to, int64_t step) {
  if (step == 0) return InvalidArgument("a step is 0");
  GRAFT_RETURN_IF_ERROR(c.builder().status());
  const Dim extent = c.shape(x)[axis];
  step = std::clamp<int64_t>(step, -INT32_MAX, INT32_MAX);
  const int64_t back = step < 0 ? 1 : 0;
  const Dim start = SliceBound(c, from, extent, 0, extent - back);
  const Dim end = SliceBound(c, to, extent, -back, extent - back);
  const Dim distance = Max(step < 0 ? start - end : end - start, 0)
                           .Simplify(c.solver().ranges());
  return c.builder().Add(
      Slice{axis, start,
            FloorDiv(distance + std::abs(step) - 1, std::abs(step)), step},
      {x});
}

// Bounds that are an input of their own may say "to the end" with a huge
// number.
absl::StatusOr<Shape> SliceBounds(NodeContext& c, size_t input,
                                  std::string_view attribute) {
  if (c.opset() < 10) {
    const Extents given = c.IntList(attribute);
    return Shape(given.begin(), given.end());
  }
  FoldingBuilder& b = c.builder();
  Value bounds = c.input(input);
  if (bounds.valid() && b.Known(bounds) == nullptr &&
      IsIndex(c.dtype(bounds)) && b.region().node(bounds).Is<Parameter>()) {
    bounds = b.Apply(Fn::kMax, b.Apply(Fn::kMin, bounds, kMaxSymbolValue),
                     -kMaxSymbolValue);
  }
  return In(std::string(attribute), c.SizesOf(bounds));
}

// For axes or steps that come from data: a gather on every axis.
Result SliceByData(NodeContext& c) {
  Formula x = Formula::Input(c, 0);
  const Formula sizes(c, c.SizeVector(x.shape()));
  const Value listed =
      c.has(3) ? c.input(3) : c.builder().Add(Iota{c.extent(c.input(1), 0)});
  GRAFT_ASSIGN_OR_RETURN(const DataAxes axes,
                         DataAxes::From(c, listed, c.rank(x)));
  const auto by_axis = [&](size_t input, Value others) {
    return sizes.Like(
        c.has(input)
            ? axes.Spread(c, Formula::Input(c, input).As(DType::kI64), others)
            : others);
  };
  const Formula steps = by_axis(4, c.Filled(c.type(sizes), 1));
  const Formula back = (steps < 0).As(DType::kI64);
  const auto from_front = [&](Formula at) {
    return (at + sizes).If(at < 0, at);
  };
  const Formula starts = from_front(by_axis(1, c.Filled(c.type(sizes), 0)))
                             .Clamped(0, sizes - back);
  const Formula ends =
      from_front(by_axis(2, sizes)).Clamped(0 - back, sizes - back);
  const Formula counts =
      (ends - starts).As(DType::kF64) / steps.As(DType::kF64);
  // A step of 0 gives a length that no size can have.
  GRAFT_ASSIGN_OR_RETURN(const Shape lengths,
                         c.SizesOf(counts.Apply(Fn::kCeil)
                                       .Apply(Fn::kMax, 0)
                                       .If(steps.Apply(Fn::kNe, 0), -1)
                                       .As(DType::kI64),
                                   Signs::kNotNegative));
  for (const int64_t axis : AxesFrom(0, lengths.size())) {
    x = x.At(axis, starts.Entry(0, axis) +
                       Formula::Count(c, lengths[axis]) * steps.Entry(0, axis));
  }
  return Value(x);
}

Result SliceOp(NodeContext& c) {
  if (c.has(1) && c.has(2) && (IsData(c, 3) || IsData(c, 4)))
    return SliceByData(c);
  GRAFT_ASSIGN_OR_RETURN(const Shape starts, SliceBounds(c, 1, "starts"));
  GRAFT_ASSIGN_OR_RETURN(const Shape ends, SliceBounds(c, 2, "ends"));
  GRAFT_ASSIGN_OR_RETURN(Extents axes, c.Ints(3, "axes"));
  GRAFT_ASSIGN_OR_RETURN(Extents steps, c.Ints(4));
  if (!c.has(3) && !c.Has("axes")) {
    axes.resize(starts.size());
    std::iota(axes.begin(), axes.end(), 0);
  }
  if (!c.input(4).valid()) steps.assign(starts.size(), 1);
  if (ends.size() != starts.size() || axes.size() != starts.size() ||
      steps.size() != starts.size()) {
    return InvalidArgument("has {} starts, {} ends, {} axes and {} steps",
                           starts.size(), ends.size(), axes.size(),
                           steps.size());
  }
  Value x = c.input(0);
  GRAFT_ASSIGN_OR_RETURN(axes, ToAxes(axes, c.shape(x).size()));
  for (size_t i = 0; i < axes.size(); ++i) {
    GRAFT_ASSIGN_OR_RETURN(
        x, SliceAxis(c, x, axes[i], starts[i], ends[i], steps[i]));
  }
  return x;
}

Result GatherOp(NodeContext& c) {
  FoldingBuilder& b = c.builder();
  Shape shape = c.shape(c.input(0));
  GRAFT_ASSIGN_OR_RETURN(const int64_t axis,
                         ToAxis(c.Int("axis", 0), shape.size()));
  const KnownTensor* known = b.Known(c.input(1));
  if (known == nullptr || !IsInteger(known->dtype) ||
      known->elements.size() != 1 ||
      !known->elements[0].integer.is_constant()) {
    return b.Add(Gather{axis, true}, {c.input(0), c.input(1)});
  }
  // One constant index is a slice, which needs no copy.
  const Dim& index = known->elements[0].integer;
  const Value slice =
      b.Add(Slice{axis, index.offset() < 0 ? index + shape[axis] : index, 1},
            {c.input(0)});
  shape.insert(shape.erase(shape.begin() + axis), known->shape.size(), 1);
  return b.ReshapeTo(slice, shape);
}

Result GatherElements(NodeContext& c) {
  const Shape shape = c.shape(c.input(1));
  if (shape.size() != c.shape(c.input(0)).size()) {
    return InvalidArgument("data {} and indices {} differ in rank",
                           ToString(c.shape(c.input(0))), ToString(shape));
  }
  GRAFT_ASSIGN_OR_RETURN(const int64_t picked,
                         ToAxis(c.Int("axis", 0), shape.size()));
  return c.TakeAlong(c.input(0), c.input(1), picked);
}

Result GatherNd(NodeContext& c) {
  Builder& b = c.builder();
  Shape shape = c.shape(c.input(1));
  const int64_t batch_dims = c.Int("batch_dims", 0);
  if (batch_dims < 0 || batch_dims >= std::ssize(shape) ||
      !shape.back().is_constant() ||
      !Range{1, c.type(c.input(0)).rank() - batch_dims}.Contains(
          shape.back().offset())) {
    return InvalidArgument("indices {} with batch_dims {} do not fit data {}",
                           ToString(shape), batch_dims,
                           ToString(c.shape(c.input(0))));
  }
  const int64_t count = shape.back().offset();
  shape.pop_back();
  std::vector<Value> operands = {c.input(0)};
  for (int64_t axis = 0; axis < batch_dims; ++axis)
    operands.push_back(c.Coordinate(shape, axis));
  for (int64_t i = 0; i < count; ++i)
    operands.push_back(c.Entry(c.input(1), std::ssize(shape), i));
  return b.Add(Gather{0, true}, operands);
}

// The `scatter` op with the node's reduction.
Result Put(NodeContext& c, Value data, Value indices, Value updates,
           int64_t axis) {
  Builder& b = c.builder();
  GRAFT_ASSIGN_OR_RETURN(
      const std::string reduction,
      c.Choice("reduction", {"none", "add", "mul", "min", "max", "mean"}));
  const DType dtype = c.dtype(data);
  indices = b.Add(Broadcast{c.shape(updates)}, {indices});
  if (reduction != "mean") {
    const ScatterKind kind =
        EnumFromName<ScatterKind>(reduction).value_or(ScatterKind::kReplace);
    // Narrow floats round once, not after each update.
    DType held = dtype;
    if (kind != ScatterKind::kReplace)
      held = dtype == DType::kBool ? DType::kI32 : c.dtype(c.Widened(data));
    return b.CastTo(b.Add(Scatter{axis, kind}, {b.CastTo(data, held), indices,
                                                b.CastTo(updates, held)}),
                    dtype);
  }
  const DType wide = IsFloat(dtype) ? DType::kF64 : DType::kI64;
  const Scatter add{axis, ScatterKind::kAdd};
  Value sums =
      b.Add(add, {b.CastTo(data, wide), indices, b.CastTo(updates, wide)});
  const Value counts = b.Add(add, {c.Filled({wide, c.shape(data)}, 1), indices,
                                   c.Filled({wide, c.shape(updates)}, 1)});
  // A mean of integers rounds down.
  if (!IsFloat(dtype)) sums = b.Apply(Fn::kSub, {sums, c.Modulo(sums, counts)});
  return b.CastTo(b.Apply(Fn::kDiv, {sums, counts}), dtype);
}

Result ScatterElements(NodeContext& c) {
  const Shape shape = c.shape(c.input(1));
  if (std::ssize(shape) != c.rank(c.input(0))) {
    return InvalidArgument("data {} and indices {} differ in rank",
                           ToString(c.shape(c.input(0))), ToString(shape));
  }
  GRAFT_ASSIGN_OR_RETURN(const int64_t picked,
                         ToAxis(c.Int("axis", 0), shape.size()));
  // On the other axes, the indices may cover only the front of the data.
  std::vector<Value> fronts = {c.input(0)};
  for (int64_t axis = 0; axis < std::ssize(shape); ++axis) {
    const Value data = fronts.back();
    fronts.push_back(axis == picked ? data
                                    : c.Part(data, axis, 0, shape[axis]));
  }
  GRAFT_ASSIGN_OR_RETURN(Value result,
                         Put(c, fronts.back(), c.input(1),
                             c.Expect(c.input(2), shape, "updates"), picked));
  for (auto axis = std::ssize(shape); axis-- > 0;) {
    const Dim whole = c.extent(fronts[axis], axis);
    if (axis == picked || whole == shape[axis]) continue;
    const Value rest =
        c.Part(fronts[axis], axis, shape[axis], whole - shape[axis]);
    result = c.Join({result, rest}, axis);
  }
  return result;
}

// Merges the indexed axes into rows, and the tuples into row numbers.
Result ScatterNd(NodeContext& c) {
  Builder& b = c.builder();
  const Shape shape = c.shape(c.input(0));
  Shape tuples = c.shape(c.input(1));
  if (tuples.empty() || !tuples.back().is_constant() ||
      tuples.back().offset() > std::ssize(shape)) {
    return InvalidArgument("indices {} do not fit data {}", ToString(tuples),
                           ToString(shape));
  }
  const int64_t count = tuples.back().offset();
  tuples.pop_back();
  Value rows = b.Scalar(DType::kI64, 0);
  for (int64_t i = 0; i < count; ++i) {
    // Looking an index up checks it, and counts a negative one from the end.
    const Value index = b.Add(
        Gather{0, true},
        {b.Add(Iota{shape[i]}), c.Entry(c.input(1), std::ssize(tuples), i)});
    rows = i == 0 ? index
                  : b.Apply(Fn::kAdd,
                            {b.Apply(Fn::kMul, {rows, b.Add(Size{shape[i]})}),
                             index});
  }
  Shape data(shape.begin() + count, shape.end());
  Shape updates = data;
  Shape given = tuples;
  given.insert(given.end(), data.begin(), data.end());
  data.insert(data.begin(),
              ElementCount({shape.begin(), shape.begin() + count}));
  updates.insert(updates.begin(), ElementCount(tuples));
  Shape thin(updates.size(), 1);
  thin[0] = ElementCount(c.shape(rows));
  GRAFT_ASSIGN_OR_RETURN(
      const Value result,
      Put(c, b.ReshapeTo(c.input(0), data), b.ReshapeTo(rows, thin),
          b.ReshapeTo(c.Expect(c.input(2), given, "updates"), updates), 0));
  return b.ReshapeTo(result, shape);
}

Result TensorScatter(NodeContext& c) {
  Builder& b = c.builder();
  Shape shape = c.shape(c.input(0));
  GRAFT_ASSIGN_OR_RETURN(const int64_t axis,
                         ToAxis(c.Int("axis", -2), shape.size()));
  GRAFT_ASSIGN_OR_RETURN(const std::string mode,
                         c.Choice("mode", {"linear", "circular"}));
  if (axis == 0) return InvalidArgument("axis 0 is the batch");
  const Dim room = std::exchange(shape[axis], c.extent(c.input(1), axis));
  Value at = c.Coordinate(shape, axis);
  if (c.has(2)) {
    Shape by_batch(shape.size(), 1);
    by_batch[0] = shape[0];
    const Value first = c.Expect(c.input(2), {shape[0]}, "write_indices");
    at = b.Apply(Fn::kAdd, {b.ReshapeTo(first, by_batch), at});
  }
  // A negative position must not count from the end.
  at = mode == "circular" ? c.Modulo(at, b.Add(Size{room}))
                          : b.Add(Gather{}, {b.Add(Iota{room}), at});
  return b.Add(Scatter{axis}, {c.input(0), b.Add(Broadcast{shape}, {at}),
                               c.Expect(c.input(1), shape, "the update")});
}

Result OneHot(NodeContext& c) {
  Builder& b = c.builder();
  GRAFT_ASSIGN_OR_RETURN(const int64_t axis,
                         ToAxis(c.Int("axis", -1), c.rank(c.input(0)) + 1));
  GRAFT_ASSIGN_OR_RETURN(const Dim depth, c.OneSize(1, Signs::kNotNegative));
  Shape shape = c.shape(c.input(0));
  shape.insert(shape.begin() + axis, depth);
  const Value given = c.WithAxis(b.CastTo(c.input(0), DType::kI64), axis);
  const Value index = b.Apply(
      Fn::kSelect, {b.Apply(Fn::kLt, given, 0),
                    b.Apply(Fn::kAdd, {given, b.Add(Size{depth})}), given});
  const Value values = c.Expect(c.input(2), {2}, "values");
  return b.Apply(Fn::kSelect,
                 {b.Apply(Fn::kEq, {index, c.Coordinate(shape, axis)}),
                  c.Entry(values, 0, 1), c.Entry(values, 0, 0)});
}

Result ReverseSequence(NodeContext& c) {
  const Shape shape = c.shape(c.input(0));
  GRAFT_ASSIGN_OR_RETURN(
      const Extents axes,
      ToAxes({c.Int("batch_axis", 1), c.Int("time_axis", 0)}, shape.size()));
  Shape by_batch(shape.size(), 1);
  by_batch[axes[0]] = shape[axes[0]];
  // Looking a length up checks it.
  const Formula lengths =
      Formula::Count(c, shape[axes[1]] + 1)
          .At(0, c.Expect(c.input(1), {shape[axes[0]]}, "sequence_lens"))
          .Reshaped(by_batch);
  const Formula time = Formula::Along(c, shape, axes[1]);
  const Value from = (lengths - 1 - time).If(time < lengths, time);
  return c.TakeAlong(c.input(0), c.builder().Add(Broadcast{shape}, {from}),
                     axes[1]);
}

// Of an odd difference, the greater half is cut or added at the end.
Result CenterCropPad(NodeContext& c) {
  Value x = c.input(0);
  GRAFT_ASSIGN_OR_RETURN(const Shape wanted, c.Sizes(1, Signs::kNotNegative));
  GRAFT_ASSIGN_OR_RETURN(
      const Extents axes,
      ToAxes(c.IntList("axes", AxesFrom(0, c.rank(x))), c.rank(x)));
  if (wanted.size() != axes.size())
    return InvalidArgument("has {} extents for {} axes", wanted.size(),
                           axes.size());
  for (size_t i = 0; i < axes.size(); ++i) {
    const Dim added = wanted[i] - c.extent(x, axes[i]);
    const Dim before =
        FloorDiv(Max(added, 0), 2) - FloorDiv(Max(added * -1, 0), 2);
    x = c.Padded(x, axes[i], before, added - before,
                 c.builder().Scalar(c.dtype(x), 0));
  }
  return x;
}

// Column minus row, for the last two axes of the input.
Result Diagonals(NodeContext& c) {
  const Type type = c.type(c.input(0));
  if (type.rank() < 2)
    return InvalidArgument("{} is not a matrix", type.ToString());
  const Shape matrix(type.shape.end() - 2, type.shape.end());
  return c.Apply(Fn::kSub, {c.Coordinate(matrix, 1), c.Coordinate(matrix, 0)});
}

Result Trilu(NodeContext& c) {
  Builder& b = c.builder();
  GRAFT_ASSIGN_OR_RETURN(const Value diagonal, Diagonals(c));
  const Value k =
      c.has(1) ? b.ReshapeTo(c.input(1), {}) : b.Scalar(DType::kI64, 0);
  const Value kept =
      b.Apply(c.Int("upper", 1) != 0 ? Fn::kGe : Fn::kLe, {diagonal, k});
  return b.Apply(Fn::kSelect,
                 {kept, c.input(0), b.Scalar(c.dtype(c.input(0)), 0)});
}

Result EyeLike(NodeContext& c) {
  Builder& b = c.builder();
  GRAFT_ASSIGN_OR_RETURN(const Value diagonal, Diagonals(c));
  GRAFT_ASSIGN_OR_RETURN(const DType dtype, c.Has("dtype")
                                                ? ToDType(c.Int("dtype", 0))
                                                : c.dtype(c.input(0)));
  return b.CastTo(b.Apply(Fn::kEq, {diagonal, b.Add(Size{c.Int("k", 0)})}),
                  dtype);
}

}  // namespace

Lowerings IndexingLowerings() {
  return {
      {"CenterCropPad", {2, CenterCropPad}},
      {"EyeLike", {1, EyeLike}},
      {"Gather", {2, GatherOp}},
      {"GatherElements", {2, GatherElements}},
      {"GatherND", {2, GatherNd}},
      {"OneHot", {3, OneHot}},
      {"ReverseSequence", {2, ReverseSequence}},
      {"ScatterElements", {3, ScatterElements}},
      {"ScatterND", {3, ScatterNd}},
      {"Scatter", {3, ScatterElements}},
      {"Slice", {1, SliceOp}},
      {"TensorScatter", {2, TensorScatter}},
      {"Trilu", {1, Trilu}},
  };
}

}  // namespace graft::onnx
