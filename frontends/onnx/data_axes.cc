#include "graft/frontends/onnx/data_axes.h"

namespace graft::onnx {

bool IsData(NodeContext& c, size_t input) {
  return c.has(input) && c.builder().Known(c.input(input)) == nullptr;
}

absl::StatusOr<DataAxes> DataAxes::From(NodeContext& c, Value given,
                                        int64_t rank) {
  Builder& b = c.builder();
  const Dim count = ElementCount(c.shape(given));
  if (!count.is_constant())
    return Unimplemented("the number of axes must be constant, not {}",
                         count.ToString());
  if (count.offset() > rank)
    return InvalidArgument("has {} axes for rank {}", count.offset(), rank);
  DataAxes axes{
      count.offset(),
      b.Add(Gather{0, true}, {b.Add(Iota{rank}), b.ReshapeTo(given, {count})})};
  axes.listed = axes.Spread(c, c.Filled({DType::kBool, {count}}, 1),
                            c.Filled({DType::kBool, {rank}}, 0));
  return axes;
}

Value DataAxes::Spread(NodeContext& c, Value values, Value others) const {
  return c.builder().Add(Scatter{0}, {others, numbers, values});
}

Value DataAxes::Unlisted(NodeContext& c) const {
  Builder& b = c.builder();
  return b.Add(TopK{0, c.extent(listed, 0) - count},
               {b.CastTo(b.Apply(Fn::kNot, {listed}), DType::kI32)});
}

absl::StatusOr<Shape> DataAxes::Without(NodeContext& c,
                                        const Shape& shape) const {
  return c.SizesOf(
      c.builder().Add(Gather{}, {c.SizeVector(shape), Unlisted(c)}),
      Signs::kNotNegative);
}

absl::StatusOr<Shape> DataAxes::WithOnes(NodeContext& c,
                                         const Shape& shape) const {
  const Value ones = c.Filled({DType::kI64, c.shape(listed)}, 1);
  return c.SizesOf(
      c.builder().Add(Scatter{0}, {ones, Unlisted(c), c.SizeVector(shape)}),
      Signs::kNotNegative);
}

}  // namespace graft::onnx
