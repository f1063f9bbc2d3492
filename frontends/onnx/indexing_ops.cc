// ONNX ops that pick elements by position.
#include <numeric>

#include "graft/frontends/onnx/node_context.h"

namespace graft::onnx {
namespace {

using Result = absl::StatusOr<Value>;

// A bound of Slice, counted from the front and clamped to [low, high].
absl::StatusOr<Dim> SliceBound(NodeContext& c, Dim bound, const Dim& extent,
                               const Dim& low, const Dim& high) {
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
      return Unimplemented(
          "the sign of the bound {} depends on the input sizes",
          bound.ToString());
    }
  }
  return Min(Max(bound, low), high).Simplify(ranges);
}

Result SliceAxis(NodeContext& c, Value x, int64_t axis, const Dim& from,
                 const Dim& to, int64_t step) {
  if (step == 0) return InvalidArgument("a step is 0");
  GRAFT_RETURN_IF_ERROR(c.builder().status());
  const Dim extent = c.shape(x)[axis];
  step = std::clamp<int64_t>(step, -INT32_MAX, INT32_MAX);
  const int64_t back = step < 0 ? 1 : 0;
  GRAFT_ASSIGN_OR_RETURN(const Dim start,
                         SliceBound(c, from, extent, 0, extent - back));
  GRAFT_ASSIGN_OR_RETURN(const Dim end,
                         SliceBound(c, to, extent, -back, extent - back));
  const Dim distance = Max(step < 0 ? start - end : end - start, 0)
                           .Simplify(c.solver().ranges());
  return c.builder().Add(
      Slice{axis, start,
            FloorDiv(distance + std::abs(step) - 1, std::abs(step)), step},
      {x});
}

Result SliceOp(NodeContext& c) {
  GRAFT_ASSIGN_OR_RETURN(const Shape starts, c.Sizes(1));
  GRAFT_ASSIGN_OR_RETURN(const Shape ends, c.Sizes(2));
  GRAFT_ASSIGN_OR_RETURN(Extents axes, c.Ints(3));
  GRAFT_ASSIGN_OR_RETURN(Extents steps, c.Ints(4));
  if (!c.input(3).valid()) {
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

Result Split(NodeContext& c) {
  const Shape shape = c.shape(c.input(0));
  GRAFT_ASSIGN_OR_RETURN(const int64_t axis,
                         ToAxis(c.Int("axis", 0), shape.size()));
  const int count = c.output_count();
  const Dim even = FloorDiv(shape[axis] + count - 1, count);
  Shape lengths(count, even);
  lengths.back() = shape[axis] - even * (count - 1);
  if (c.input(1).valid()) {
    GRAFT_ASSIGN_OR_RETURN(lengths, c.Sizes(1));
  }
  if (std::ssize(lengths) != count ||
      !c.solver().AssumeEqual(
          std::accumulate(lengths.begin(), lengths.end(), Dim()),
          shape[axis])) {
    return InvalidArgument("cannot split axis {} of {} into {} for {} outputs",
                           axis, ToString(shape), ToString(lengths), count);
  }
  std::vector<Value> parts;
  Dim start;
  for (const Dim& length : lengths) {
    parts.push_back(c.builder().Add(Slice{axis, start, length}, {c.input(0)}));
    start = start + length;
  }
  c.further_outputs().assign(parts.begin() + 1, parts.end());
  return parts[0];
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
  std::vector<Value> operands = {c.input(0)};
  for (int64_t axis = 0; axis < std::ssize(shape); ++axis) {
    operands.push_back(axis == picked ? c.input(1) : c.Coordinate(shape, axis));
  }
  return c.builder().Add(Gather{0, true}, operands);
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
  for (int64_t i = 0; i < count; ++i) {
    operands.push_back(b.ReshapeTo(
        b.Add(Slice{std::ssize(shape), i, 1}, {c.input(1)}), shape));
  }
  return b.Add(Gather{0, true}, operands);
}

Result Trilu(NodeContext& c) {
  Builder& b = c.builder();
  const Type type = c.type(c.input(0));
  if (type.rank() < 2)
    return InvalidArgument("{} is not a matrix", type.ToString());
  const Shape matrix(type.shape.end() - 2, type.shape.end());
  const Value diagonal =
      b.Apply(Fn::kSub, {c.Coordinate(matrix, 1), c.Coordinate(matrix, 0)});
  const Value k = c.input(1).valid() ? b.ReshapeTo(c.input(1), {})
                                     : b.Scalar(DType::kI64, 0);
  const Value kept =
      b.Apply(c.Int("upper", 1) != 0 ? Fn::kGe : Fn::kLe, {diagonal, k});
  return b.Apply(Fn::kSelect, {kept, c.input(0), b.Scalar(type.dtype, 0)});
}

}  // namespace

Lowerings IndexingLowerings() {
  return {
      {"Gather", {2, GatherOp}},   {"GatherElements", {2, GatherElements}},
      {"GatherND", {2, GatherNd}}, {"Slice", {3, SliceOp}},
      {"Split", {1, Split}},       {"Trilu", {1, Trilu}},
  };
}

}  // namespace graft::onnx
