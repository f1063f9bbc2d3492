// ONNX ops that make tensors, or read and rearrange their shapes.
#include <algorithm>
#include <cmath>

#include "graft/frontends/onnx/node_context.h"
#include "graft/ir/support/text.h"

namespace graft::onnx {
namespace {

using Result = absl::StatusOr<Value>;

Result ConstantOp(NodeContext& c) {
  Tensor tensor;
  if (const auto* value = c.Attribute("value")) {
    GRAFT_ASSIGN_OR_RETURN(tensor, c.tensors().Read(value->t()));
  } else if (const auto* real = c.Attribute("value_float")) {
    tensor = Tensor::FromDoubles(DType::kF32, {}, {real->f()});
  } else if (const auto* integer = c.Attribute("value_int")) {
    tensor = Tensor::FromInts(DType::kI64, {}, {integer->i()});
  } else if (const auto* reals = c.Attribute("value_floats")) {
    tensor =
        Tensor::FromDoubles(DType::kF32, {reals->floats_size()},
                            {reals->floats().begin(), reals->floats().end()});
  } else if (const auto* ints = c.Attribute("value_ints")) {
    tensor = Tensor::FromInts(DType::kI64, {ints->ints_size()},
                              {ints->ints().begin(), ints->ints().end()});
  } else {
    return Unimplemented("only dense numeric constants are supported");
  }
  return c.builder().Add(Constant{tensor});
}

Result ConstantOfShape(NodeContext& c) {
  Builder& b = c.builder();
  GRAFT_ASSIGN_OR_RETURN(const Shape shape, c.Sizes(0));
  Tensor fill(DType::kF32, {});
  if (const auto* value = c.Attribute("value")) {
    GRAFT_ASSIGN_OR_RETURN(fill, c.tensors().Read(value->t()));
  }
  return b.Add(Broadcast{shape}, {b.ReshapeTo(b.Add(Constant{fill}), {})});
}

absl::StatusOr<Dim> RangeLength(NodeContext& c) {
  std::vector<KnownElement> given;
  for (size_t i = 0; i < 3; ++i) {
    const KnownTensor* known = c.builder().Known(c.input(i));
    if (known == nullptr || known->elements.size() != 1) {
      return Unimplemented(
          "input {} must be a scalar that follows from constants and input "
          "sizes alone",
          i);
    }
    given.push_back(known->elements[0]);
  }
  if (IsFloat(c.type(c.input(0)).dtype)) {
    const double steps =
        std::ceil((given[1].real - given[0].real) / given[2].real);
    if (!(steps <= kMaxSymbolValue))
      return InvalidArgument("the range has {} steps", steps);
    return Dim(static_cast<int64_t>(std::max(steps, 0.0)));
  }
  const Dim& delta = given[2].integer;
  if (!delta.is_constant() || delta == 0)
    return InvalidArgument("delta is {}, not a non-zero constant",
                           delta.ToString());
  const int sign = delta.offset() < 0 ? -1 : 1;
  const Dim distance = (given[1].integer - given[0].integer) * sign;
  return Max(FloorDiv(distance + delta * sign - 1, delta * sign), 0)
      .Simplify(c.solver().ranges());
}

Result RangeOp(NodeContext& c) {
  FoldingBuilder& b = c.builder();
  GRAFT_ASSIGN_OR_RETURN(const Dim length, RangeLength(c));
  Value result = b.CastTo(b.Add(Iota{length}), c.type(c.input(0)).dtype);
  if (b.Known(c.input(2))->elements[0].integer != 1)
    result = b.Apply(Fn::kMul, {result, b.ReshapeTo(c.input(2), {})});
  const KnownElement& start = b.Known(c.input(0))->elements[0];
  return start.integer == 0 && start.real == 0
             ? result
             : b.Apply(Fn::kAdd, {result, b.ReshapeTo(c.input(0), {})});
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

Result ReshapeOp(NodeContext& c) {
  const Shape from = c.shape(c.input(0));
  GRAFT_ASSIGN_OR_RETURN(Shape shape, c.Sizes(1));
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

Result Flatten(NodeContext& c) {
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
  GRAFT_ASSIGN_OR_RETURN(Extents axes, c.Ints(1));
  GRAFT_ASSIGN_OR_RETURN(axes, ToAxes(axes, c.shape(x).size()));
  for (const int64_t axis : axes) x = c.Fit(x, axis, 1);
  for (int axis = 0; axis < c.type(x).rank() && !c.input(1).valid(); ++axis) {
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
    const bool dropped = c.input(1).valid()
                             ? std::count(axes.begin(), axes.end(), axis) > 0
                             : from[axis] == 1;
    if (dropped && from[axis] != 1)
      return InvalidArgument("axis {} of {} is not 1", axis, ToString(from));
    if (!dropped) shape.push_back(from[axis]);
  }
  return c.builder().ReshapeTo(x, shape);
}

Result Unsqueeze(NodeContext& c) {
  Shape shape = c.shape(c.input(0));
  GRAFT_ASSIGN_OR_RETURN(Extents axes, c.Ints(1));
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
  GRAFT_ASSIGN_OR_RETURN(Shape shape, c.Sizes(1));
  const Shape from = c.shape(x);
  for (int64_t back = 1; back <= std::min(std::ssize(from), std::ssize(shape));
       ++back) {
    const int64_t axis = std::ssize(from) - back;
    Dim& wanted = shape.end()[-back];
    if (from[axis] == 1 || wanted == 1 || from[axis] == wanted) continue;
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
  GRAFT_ASSIGN_OR_RETURN(const Shape repeats, c.Sizes(1));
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
  const Shape first = c.shape(c.input(0));
  GRAFT_ASSIGN_OR_RETURN(const int64_t joined,
                         ToAxis(c.Int("axis", 0), first.size()));
  std::vector<Value> parts = c.inputs();
  for (Value& part : parts) {
    for (int64_t axis = 0;
         axis < std::ssize(first) && c.shape(part).size() == first.size();
         ++axis) {
      if (axis != joined) part = c.Fit(part, axis, first[axis]);
    }
  }
  return c.builder().Add(Concat{joined}, parts);
}

}  // namespace

Lowerings LayoutLowerings() {
  return {
      {"Concat", {1, ConcatOp}},
      {"Constant", {0, ConstantOp}},
      {"ConstantOfShape", {1, ConstantOfShape}},
      {"Expand", {2, Expand}},
      {"Flatten", {1, Flatten}},
      {"Range", {3, RangeOp}},
      {"Reshape", {2, ReshapeOp}},
      {"Shape", {1, ShapeOp}},
      {"Size",
       {1,
        [](NodeContext& c) {
          return c.builder().Add(Size{ElementCount(c.shape(c.input(0)))});
        }}},
      {"Squeeze", {1, Squeeze}},
      {"Tile", {2, Tile}},
      {"Transpose", {1, TransposeOp}},
      {"Unsqueeze", {2, Unsqueeze}},
  };
}

}  // namespace graft::onnx
