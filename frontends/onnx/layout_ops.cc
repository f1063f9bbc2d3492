// ONNX ops that make tensors, or read and rearrange their shapes.
#include <algorithm>
#include <cmath>

#include "graft/frontends/onnx/data_axes.h"
#include "graft/ir/support/text.h"

namespace graft::onnx {
namespace {

Result ConstantOp(NodeContext& c) {
  Tensor tensor;
  if (c.Has("value")) {
    GRAFT_ASSIGN_OR_RETURN(tensor, c.TensorAttribute("value", {}));
  } else if (c.Has("value_float")) {
    tensor = Tensor::FromDoubles(DType::kF32, {}, {c.Float("value_float", 0)});
  } else if (c.Has("value_int")) {
    tensor = Tensor::FromInts(DType::kI64, {}, {c.Int("value_int", 0)});
  } else if (c.Has("value_floats")) {
    const std::vector<double> reals = c.FloatList("value_floats");
    tensor = Tensor::FromDoubles(DType::kF32, {std::ssize(reals)}, reals);
  } else if (c.Has("value_ints")) {
    const Extents ints = c.IntList("value_ints");
    tensor = Tensor::FromInts(DType::kI64, {std::ssize(ints)}, ints);
  } else {
    return Unimplemented("only dense numeric constants are supported");
  }
  return c.builder().Add(Constant{tensor});
}

Result ConstantOfShape(NodeContext& c) {
  Builder& b = c.builder();
  GRAFT_ASSIGN_OR_RETURN(const Shape shape, c.Sizes(0, Signs::kNotNegative));
  GRAFT_ASSIGN_OR_RETURN(const Tensor fill,
                         c.TensorAttribute("value", Tensor(DType::kF32, {})));
  return b.Add(Broadcast{shape}, {b.ReshapeTo(b.Add(Constant{fill}), {})});
}

// Where the limits are not whole, or the step is not constant. It folds if they
// all are.
absl::StatusOr<Dim> CountedRangeLength(NodeContext& c) {
  Builder& b = c.builder();
  const auto given = [&](size_t input) {
    return b.CastTo(b.ReshapeTo(c.input(input), {}), DType::kF64);
  };
  const Value steps =
      b.Apply(Fn::kDiv, {b.Apply(Fn::kSub, {given(1), given(0)}), given(2)});
  GRAFT_ASSIGN_OR_RETURN(
      Dim length,
      c.Measure(b.CastTo(b.Apply(Fn::kMax, b.Apply(Fn::kCeil, {steps}), 0),
                         DType::kI64)));
  if (length.offset() > kMaxSymbolValue)
    return InvalidArgument("the range has {} steps", length.offset());
  return length;
}

absl::StatusOr<Dim> RangeLength(NodeContext& c) {
  const std::optional<Dim> delta = c.AsSize(c.input(2));
  if (delta == Dim(0)) return InvalidArgument("delta is 0");
  if (!delta || !delta->is_constant()) return CountedRangeLength(c);
  for (size_t limit = 0; limit < 2 && IsInteger(c.dtype(c.input(0))); ++limit)
    GRAFT_RETURN_IF_ERROR(c.OneSize(limit).status());
  const std::optional<Dim> start = c.AsSize(c.input(0));
  const std::optional<Dim> limit = c.AsSize(c.input(1));
  if (!start || !limit) return CountedRangeLength(c);
  const int sign = delta->offset() < 0 ? -1 : 1;
  const Dim distance = (*limit - *start) * sign;
  return Max(FloorDiv(distance + *delta * sign - 1, *delta * sign), 0)
      .Simplify(c.solver().ranges());
}

Result RangeOp(NodeContext& c) {
  Builder& b = c.builder();
  GRAFT_ASSIGN_OR_RETURN(const Dim length, RangeLength(c));
  const Value start = c.Widened(b.ReshapeTo(c.input(0), {}));
  const Value delta = c.Widened(b.ReshapeTo(c.input(2), {}));
  Value result = b.CastTo(b.Add(Iota{length}), c.dtype(start));
  if (c.AsSize(delta) != Dim(1)) result = b.Apply(Fn::kMul, {result, delta});
  if (c.AsSize(start) != Dim(0)) result = b.Apply(Fn::kAdd, {result, start});
  return b.CastTo(result, c.dtype(c.input(0)));
}

Result ShapeOp(NodeContext& c) {
  const Shape shape = c.shape(c.input(0));
  const int64_t rank = std::ssize(shape);
  const auto clamp = [&](int64_t axis) {
    return std::clamp<int64_t>(axis < 0 ? axis + rank : axis, 0, rank);
  };
  const int64_t start = clamp(c.Int("start", 0));
  return c.SizeVector(
      {shape.begin() + start,
       shape.begin() + std::max(start, clamp(c.Int("end", rank)))});
}

// A shape that is all data has its 0s and its -1 filled in on the device.
Value TargetShape(NodeContext& c) {
  FoldingBuilder& b = c.builder();
  Value target = c.input(1);
  const Dim rank = c.extent(target, 0);
  if (b.Known(target) != nullptr ||
      c.type(target) != Type{DType::kI64, {rank}} || !rank.is_constant() ||
      rank.offset() > kMaxRank || b.region().node(target).Is<Concat>())
    return target;
  Shape from = c.shape(c.input(0));
  const Value count = b.Add(Size{ElementCount(from)});
  from.resize(rank.offset(), 0);
  if (!c.Flag("allowzero")) {
    target = b.Apply(Fn::kSelect,
                     {b.Apply(Fn::kEq, target, 0), c.SizeVector(from), target});
  }
  Value others = b.Scalar(DType::kI64, -1);
  for (int64_t axis = 0; axis < rank.offset(); ++axis)
    others = b.Apply(Fn::kMul, {others, c.Entry(target, 0, axis)});
  return b.Apply(Fn::kSelect, {b.Apply(Fn::kEq, target, -1),
                               b.Apply(Fn::kDiv, {count, others}), target});
}

Result ReshapeOp(NodeContext& c) {
  const Shape from = c.shape(c.input(0));
  GRAFT_ASSIGN_OR_RETURN(
      Shape shape,
      In("input 1", c.SizesOf(TargetShape(c), Signs::kNotNegative)));
  for (size_t axis = 0; axis < shape.size() && c.Int("allowzero", 0) == 0;
       ++axis) {
    if (shape[axis] != 0) continue;
    if (axis >= from.size())
      return InvalidArgument("0 at axis {} copies nothing from {}", axis,
                             ToString(from));
    shape[axis] = from[axis];
  }
  if (const auto open = std::find(shape.begin(), shape.end(), Dim(-1));
      open != shape.end()) {
    absl::Status unfit = InvalidArgument("cannot reshape {} to {}",
                                         ToString(from), ToString(shape));
    *open = 1;
    *open = FloorDiv(ElementCount(from), ElementCount(shape));
    if (!open->valid()) return unfit;
  }
  return c.builder().ReshapeTo(c.input(0), shape);
}

Result FlattenOp(NodeContext& c) {
  const Shape shape = c.shape(c.input(0));
  int64_t axis = c.Int("axis", 1);
  if (axis != std::ssize(shape)) {
    GRAFT_ASSIGN_OR_RETURN(axis, ToAxis(axis, shape.size()));
  }
  const auto split = shape.begin() + axis;
  return c.builder().ReshapeTo(c.input(0),
                               {ElementCount({shape.begin(), split}),
                                ElementCount({split, shape.end()})});
}

Result Squeeze(NodeContext& c) {
  Value x = c.input(0);
  if (IsData(c, 1)) {
    GRAFT_ASSIGN_OR_RETURN(const DataAxes axes,
                           DataAxes::From(c, c.input(1), c.rank(x)));
    GRAFT_ASSIGN_OR_RETURN(const Shape shape, axes.Without(c, c.shape(x)));
    return c.builder().ReshapeTo(x, shape);
  }
  const bool listed = c.has(1) || c.Has("axes");
  GRAFT_ASSIGN_OR_RETURN(Extents axes, c.Ints(1, "axes"));
  GRAFT_ASSIGN_OR_RETURN(axes, ToAxes(axes, c.shape(x).size()));
  for (const int64_t axis : axes) x = c.Fit(x, axis, 1);
  for (int axis = 0; axis < c.type(x).rank() && !listed; ++axis) {
    x = c.FitIfOne(x, axis);
    const Dim extent = c.shape(x)[axis];
    if (extent != 1 && extent.Bounds(c.solver().ranges()).Contains(1)) {
      return Unimplemented(
          "the result's rank depends on whether {} is 1; export with the axes "
          "given",
          extent.ToString());
    }
  }
  const Shape from = c.shape(x);
  Shape shape;
  for (int64_t axis = 0; axis < std::ssize(from); ++axis) {
    const bool dropped = listed ? std::count(axes.begin(), axes.end(), axis) > 0
                                : from[axis] == 1;
    if (dropped && from[axis] != 1)
      return InvalidArgument("axis {} of {} is not 1", axis, ToString(from));
    if (!dropped) shape.push_back(from[axis]);
  }
  return c.builder().ReshapeTo(x, shape);
}

Result Unsqueeze(NodeContext& c) {
  Shape shape = c.shape(c.input(0));
  if (!c.has(1) && !c.Has("axes")) return InvalidArgument("has no axes");
  if (IsData(c, 1)) {
    const Dim rank = ElementCount(c.shape(c.input(1))) + std::ssize(shape);
    GRAFT_ASSIGN_OR_RETURN(const DataAxes axes,
                           DataAxes::From(c, c.input(1), rank.offset()));
    GRAFT_ASSIGN_OR_RETURN(shape, axes.WithOnes(c, shape));
    return c.builder().ReshapeTo(c.input(0), shape);
  }
  GRAFT_ASSIGN_OR_RETURN(Extents axes, c.Ints(1, "axes"));
  GRAFT_ASSIGN_OR_RETURN(axes, ToAxes(axes, shape.size() + axes.size()));
  std::sort(axes.begin(), axes.end());
  for (const int64_t axis : axes) shape.insert(shape.begin() + axis, 1);
  return c.builder().ReshapeTo(c.input(0), shape);
}

Result TransposeOp(NodeContext& c) {
  GRAFT_ASSIGN_OR_RETURN(Extents order, c.Ints(1, "perm"));
  if (order.empty()) {
    for (int axis = c.type(c.input(0)).rank(); axis-- > 0;)
      order.push_back(axis);
  }
  return c.builder().Permute(c.input(0), order);
}

Result Expand(NodeContext& c) {
  Value x = c.input(0);
  GRAFT_ASSIGN_OR_RETURN(Shape shape, c.Sizes(1, Signs::kNotNegative));
  const Shape from = c.shape(x);
  for (int64_t back = 1; back <= std::min(std::ssize(from), std::ssize(shape));
       ++back) {
    const int64_t axis = std::ssize(from) - back;
    Dim& wanted = shape.end()[-back];
    if (from[axis] == 1 && c.solver().AssumeOneEntry(wanted)) wanted = 1;
    if (from[axis] == 1 || wanted == 1 || from[axis] == wanted) continue;
    if (c.solver().IsFresh(from[axis])) {
      x = c.Stretched(x, axis, wanted);
      continue;
    }
    if (from[axis].is_constant() && c.solver().IsFresh(wanted)) {
      // Only for its check: the data may ask for 1, or for what is there.
      c.Stretched(c.builder().Add(Iota{wanted}), 0, from[axis]);
      wanted = 1;
    }
    if (c.solver().AssumeOne(wanted)) wanted = 1;
    x = c.FitIfOne(x, axis);
    if (c.shape(x)[axis] != 1 && wanted != 1) x = c.Fit(x, axis, wanted);
  }
  GRAFT_ASSIGN_OR_RETURN(shape, BroadcastShapes(c.shape(x), shape));
  return c.builder().Add(Broadcast{shape}, {x});
}

Result Tile(NodeContext& c) {
  Builder& b = c.builder();
  Value x = c.input(0);
  Shape shape = c.shape(x);
  GRAFT_ASSIGN_OR_RETURN(const Shape repeats, c.Sizes(1, Signs::kNotNegative));
  if (repeats.size() != shape.size())
    return InvalidArgument("{} repeats for rank {}", repeats.size(),
                           shape.size());
  for (int64_t axis = 0; axis < std::ssize(shape); ++axis) {
    if (repeats[axis] == 1) continue;
    Shape split = shape;
    split.insert(split.begin() + axis, 1);
    x = b.ReshapeTo(x, split);
    split[axis] = repeats[axis];
    shape[axis] = shape[axis] * repeats[axis];
    x = b.ReshapeTo(b.Add(Broadcast{split}, {x}), shape);
  }
  return x;
}

Result ConcatOp(NodeContext& c) {
  GRAFT_ASSIGN_OR_RETURN(const int64_t axis,
                         ToAxis(c.Int("axis", 0), c.rank(c.input(0))));
  return c.Join(c.inputs(), axis);
}

enum class Towards : uint8_t { kSpace, kDepth };

// Trades squares of pixels for channels, or channels for them.
template <Towards Way>
Result MoveBlocks(NodeContext& c) {
  Builder& b = c.builder();
  const Shape x = c.shape(c.input(0));
  const Dim side = c.Int("blocksize", 0);
  GRAFT_ASSIGN_OR_RETURN(const std::string mode,
                         c.Choice("mode", {"DCR", "CRD"}));
  if (x.size() != 4 || side.offset() <= 0) {
    return InvalidArgument("cannot move blocks of {} in {}", side.ToString(),
                           ToString(x));
  }
  // The place of each deep axis among [n, channel, y, down, x, across].
  const Extents order =
      mode == "DCR" ? Extents{0, 3, 5, 1, 2, 4} : Extents{0, 1, 3, 5, 2, 4};
  if (Way == Towards::kDepth) {
    const Shape s = {
        x[0], x[1], FloorDiv(x[2], side), side, FloorDiv(x[3], side), side};
    return b.ReshapeTo(b.Permute(b.ReshapeTo(c.input(0), s), order),
                       {s[0], s[1] * side * side, s[2], s[4]});
  }
  const Shape s = {x[0], FloorDiv(x[1], side * side), x[2], side, x[3], side};
  Shape deep;
  Extents back(order.size());
  for (const int64_t place : order) {
    back[place] = std::ssize(deep);
    deep.push_back(s[place]);
  }
  return b.ReshapeTo(b.Permute(b.ReshapeTo(c.input(0), deep), back),
                     {s[0], s[1], s[2] * side, s[4] * side});
}

}  // namespace

Lowerings LayoutLowerings() {
  return {
      {"Concat", {1, ConcatOp}},
      {"Constant", {0, ConstantOp}},
      {"ConstantOfShape", {1, ConstantOfShape}},
      {"DepthToSpace", {1, MoveBlocks<Towards::kSpace>}},
      {"Expand", {2, Expand}},
      {"Flatten", {1, FlattenOp}},
      {"Range", {3, RangeOp}},
      {"Reshape", {2, ReshapeOp}},
      {"Shape", {1, ShapeOp}},
      {"Size",
       {1,
        [](NodeContext& c) {
          return c.builder().Add(Size{ElementCount(c.shape(c.input(0)))});
        }}},
      {"SpaceToDepth", {1, MoveBlocks<Towards::kDepth>}},
      {"Squeeze", {1, Squeeze}},
      {"Tile", {2, Tile}},
      {"Transpose", {1, TransposeOp}},
      {"Unsqueeze", {1, Unsqueeze}},
  };
}

}  // namespace graft::onnx
