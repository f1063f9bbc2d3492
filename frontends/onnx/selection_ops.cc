// ONNX ops that keep as many elements as the data says.
#include "graft/frontends/onnx/node_context.h"

namespace graft::onnx {
namespace {

Value Flattened(NodeContext& c, Value x) {
  return c.builder().ReshapeTo(x, {ElementCount(c.shape(x))});
}

// Where a vector of booleans is true, in order.
Result TruePositions(NodeContext& c, Value flags) {
  Builder& b = c.builder();
  const Value ones = b.CastTo(flags, DType::kI64);
  GRAFT_ASSIGN_OR_RETURN(const Dim count,
                         c.Measure(b.Add(Reduce{Reduction::kSum, 0}, {ones})));
  // The false ones all go to a place in front, which is cut off.
  const Value places = b.Apply(Fn::kMul, {b.Add(CumSum{0}, {ones}), ones});
  return c.Part(b.Add(Scatter{0}, {c.Filled({DType::kI64, {count + 1}}, 0),
                                   places, b.Add(Iota{c.extent(flags, 0)})}),
                0, 1, count);
}

Result NonZero(NodeContext& c) {
  Builder& b = c.builder();
  const Shape shape = c.shape(c.input(0));
  GRAFT_ASSIGN_OR_RETURN(
      Value rest,
      TruePositions(c, Flattened(c, b.CastTo(c.input(0), DType::kBool))));
  rest = c.WithAxis(rest, 0);
  if (shape.empty()) return c.Part(rest, 0, 0, 0);
  std::vector<Value> rows(shape.size());
  for (size_t axis = shape.size() - 1; axis > 0; --axis) {
    const Value extent = b.Add(Size{shape[axis]});
    rows[axis] = b.Apply(Fn::kRem, {rest, extent});
    rest = b.Apply(Fn::kDiv, {rest, extent});
  }
  rows[0] = rest;
  return b.Add(Concat{0}, rows);
}

Result Compress(NodeContext& c) {
  const Value x = c.Has("axis") ? c.input(0) : Flattened(c, c.input(0));
  GRAFT_ASSIGN_OR_RETURN(const int64_t axis,
                         ToAxis(c.Int("axis", 0), c.rank(x)));
  if (c.rank(c.input(1)) != 1 || c.dtype(c.input(1)) != DType::kBool)
    return InvalidArgument("the condition must be a vector of booleans");
  GRAFT_ASSIGN_OR_RETURN(const Value kept, TruePositions(c, c.input(1)));
  return c.builder().Add(Gather{axis}, {x, kept});
}

Value Pick(NodeContext& c, Value x, Value positions) {
  return c.builder().Add(Gather{}, {x, positions});
}

// For each entry of a permutation, where it is.
Value Inverse(NodeContext& c, Value order) {
  const Value steps = c.builder().Add(Iota{c.extent(order, 0)});
  return c.builder().Add(Scatter{0}, {steps, order, steps});
}

// The order of the rows from the greatest on, in which equal ones keep theirs.
Value Descending(NodeContext& c, Value rows) {
  Builder& b = c.builder();
  const Dim count = c.extent(rows, 0);
  Value order = b.Add(Iota{count});
  for (int64_t column = c.extent(rows, 1).offset(); column-- > 0;) {
    const Value keys = Pick(c, c.Entry(rows, 1, column), order);
    order = Pick(c, order, b.Add(TopK{0, count}, {keys}));
  }
  return order;
}

Result Unique(NodeContext& c) {
  Builder& b = c.builder();
  const Value x = c.Has("axis") ? c.input(0) : Flattened(c, c.input(0));
  GRAFT_ASSIGN_OR_RETURN(const int64_t axis,
                         ToAxis(c.Int("axis", 0), c.rank(x)));
  const Dim count = c.extent(x, axis);
  Shape others = c.shape(x);
  others.erase(others.begin() + axis);
  const Dim width = ElementCount(others);
  if (!width.is_constant() || width.offset() > kMaxKnownElements)
    return Unimplemented("a slice must have a constant size up to {}",
                         kMaxKnownElements);
  const Value rows = b.ReshapeTo(c.MoveAxis(x, axis, 0), {count, width});
  const Value order = Descending(c, rows);
  const Value steps = b.Add(Iota{count});
  const Value before =
      Pick(c, order, b.Apply(Fn::kMax, b.Apply(Fn::kSub, steps, 1), 0));
  const Value differs =
      b.CastTo(b.Apply(Fn::kNe, {Pick(c, rows, order), Pick(c, rows, before)}),
               DType::kI32);
  const Value starts = b.Apply(
      Fn::kOr,
      {b.Apply(Fn::kEq, steps, 0),
       b.CastTo(Flattened(c, b.Add(Reduce{Reduction::kSum, 1}, {differs})),
                DType::kBool)});
  GRAFT_ASSIGN_OR_RETURN(const Value heads, TruePositions(c, starts));
  const Dim kinds = c.extent(heads, 0);
  const Value firsts = Pick(c, order, heads);
  const Value listed =
      c.Int("sorted", 1) != 0
          ? c.Reversed(b.Add(Iota{kinds}), 0)
          : b.Add(TopK{0, kinds}, {b.Apply(Fn::kNeg, {firsts})});
  const Value runs =
      b.Apply(Fn::kSub, b.Add(CumSum{0}, {b.CastTo(starts, DType::kI64)}), 1);
  const Value inverse =
      Pick(c, Inverse(c, listed), Pick(c, runs, Inverse(c, order)));
  c.further_outputs() = {Pick(c, firsts, listed), inverse,
                         b.Add(Scatter{0, ScatterKind::kAdd},
                               {c.Filled({DType::kI64, {kinds}}, 0), inverse,
                                c.Filled({DType::kI64, {count}}, 1)})};
  return b.Add(Gather{axis}, {x, c.further_outputs()[0]});
}

}  // namespace

Lowerings SelectionLowerings() {
  return {
      {"Compress", {2, Compress}},
      {"NonZero", {1, NonZero}},
      {"Unique", {1, Unique}},
  };
}

}  // namespace graft::onnx
