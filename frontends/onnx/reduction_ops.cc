// ONNX ops that combine elements along axes: reductions, norms and products.
#include <algorithm>
#include <numeric>

#include "graft/frontends/onnx/node_context.h"

namespace graft::onnx {
namespace {

using Result = absl::StatusOr<Value>;

// Reduces sorted `axes` in one step, so that the result rounds once.
Value ReduceAxes(Builder& b, Value x, Reduction kind, const Extents& axes) {
  if (axes.empty() || !b.status().ok()) return x;
  if (axes.size() == 1) return b.Add(Reduce{kind, axes[0]}, {x});
  Shape result = b.type(x).shape;
  Extents order;
  Shape rows;
  Dim reduced = 1;
  for (int64_t axis = 0; axis < std::ssize(result); ++axis) {
    if (std::binary_search(axes.begin(), axes.end(), axis)) {
      reduced = reduced * std::exchange(result[axis], 1);
    } else {
      order.push_back(axis);
      rows.push_back(result[axis]);
    }
  }
  order.insert(order.end(), axes.begin(), axes.end());
  rows.push_back(reduced);
  return b.ReshapeTo(b.Add(Reduce{kind, std::ssize(rows) - 1},
                           {b.ReshapeTo(b.Permute(x, order), rows)}),
                     result);
}

Extents AxesFrom(int64_t first, size_t rank) {
  Extents axes(rank - first);
  std::iota(axes.begin(), axes.end(), first);
  return axes;
}

Result ReduceOp(NodeContext& c, Reduction kind, Extents axes) {
  Builder& b = c.builder();
  const Type type = c.type(c.input(0));
  GRAFT_ASSIGN_OR_RETURN(axes, ToAxes(axes, type.rank()));
  if (axes.empty() && c.Int("noop_with_empty_axes", 0) == 0)
    axes = AxesFrom(0, type.rank());
  std::sort(axes.begin(), axes.end());
  const bool logical = type.dtype == DType::kBool;
  Value result = ReduceAxes(
      b, logical ? b.CastTo(c.input(0), DType::kI8) : c.input(0), kind, axes);
  if (logical) result = b.Apply(Fn::kGt, result, 0);
  if (c.Int("keepdims", 1) != 0) return result;
  Shape shape = type.shape;
  for (size_t i = axes.size(); i-- > 0;) shape.erase(shape.begin() + axes[i]);
  return b.ReshapeTo(result, shape);
}

Lowering Reducing(Reduction kind) {
  return {1, [kind](NodeContext& c) -> Result {
            GRAFT_ASSIGN_OR_RETURN(const Extents axes, c.Ints(1, "axes"));
            return ReduceOp(c, kind, axes);
          }};
}

Result ArgMax(NodeContext& c) {
  if (c.Int("select_last_index", 0) != 0)
    return Unimplemented("select_last_index is not supported");
  return ReduceOp(c, Reduction::kArgMax, {c.Int("axis", 0)});
}

Result CumSumOp(NodeContext& c) {
  Builder& b = c.builder();
  const Type type = c.type(c.input(0));
  GRAFT_ASSIGN_OR_RETURN(const Extents axes, c.Ints(1));
  if (axes.size() != 1)
    return InvalidArgument("takes one axis, not {}", axes.size());
  GRAFT_ASSIGN_OR_RETURN(const int64_t axis, ToAxis(axes[0], type.rank()));
  const Dim& length = type.shape[axis];
  const auto turn = [&](Value x) {
    return c.Int("reverse", 0) != 0
               ? b.Add(Slice{axis, length - 1, length, -1}, {x})
               : x;
  };
  Value sums = b.Add(CumSum{axis}, {turn(c.input(0))});
  if (c.Int("exclusive", 0) != 0) {
    Shape edge = type.shape;
    edge[axis] = 1;
    const Value zero = b.Add(Broadcast{edge}, {b.Scalar(type.dtype, 0)});
    sums = b.Add(Slice{axis, 0, length}, {b.Add(Concat{axis}, {zero, sums})});
  }
  return turn(sums);
}

Result SoftmaxOp(NodeContext& c) {
  GRAFT_ASSIGN_OR_RETURN(const int64_t axis,
                         ToAxis(c.Int("axis", -1), c.shape(c.input(0)).size()));
  return c.builder().Add(Softmax{axis}, {c.input(0)});
}

Result LayerNormalization(NodeContext& c) {
  Builder& b = c.builder();
  const Type type = c.type(c.input(0));
  GRAFT_ASSIGN_OR_RETURN(const int64_t first,
                         ToAxis(c.Int("axis", -1), type.rank()));
  const Extents axes = AxesFrom(first, type.rank());
  const DType wide = type.dtype == DType::kF64 ? DType::kF64 : DType::kF32;
  const Value x = b.CastTo(c.input(0), wide);
  const Value mean = ReduceAxes(b, x, Reduction::kMean, axes);
  const Value centred = b.Apply(Fn::kSub, {x, mean});
  const Value variance = ReduceAxes(b, b.Apply(Fn::kMul, {centred, centred}),
                                    Reduction::kMean, axes);
  const Value deviation = b.Apply(
      Fn::kSqrt, {b.Apply(Fn::kAdd, variance, c.Float("epsilon", 1e-5))});
  const Value inverse = b.Apply(Fn::kDiv, {b.Scalar(wide, 1), deviation});
  c.further_outputs() = {b.CastTo(mean, DType::kF32),
                         b.CastTo(inverse, DType::kF32)};
  Value y = c.Apply(Fn::kMul, {b.Apply(Fn::kMul, {centred, inverse}),
                               b.CastTo(c.input(1), wide)});
  if (c.input(2).valid())
    y = c.Apply(Fn::kAdd, {y, b.CastTo(c.input(2), wide)});
  return b.CastTo(y, type.dtype);
}

Result MatMulOp(NodeContext& c) {
  Builder& b = c.builder();
  const Shape left = c.shape(c.input(0));
  const Shape right = c.shape(c.input(1));
  // A vector stands for a matrix of one row or column, which the result drops.
  const Value product = c.MatMul(
      left.size() == 1 ? b.ReshapeTo(c.input(0), {1, left[0]}) : c.input(0),
      right.size() == 1 ? b.ReshapeTo(c.input(1), {right[0], 1}) : c.input(1));
  GRAFT_RETURN_IF_ERROR(b.status());
  Shape shape = c.shape(product);
  if (left.size() == 1) shape.erase(shape.end() - 2);
  if (right.size() == 1) shape.pop_back();
  return b.ReshapeTo(product, shape);
}

Result Gemm(NodeContext& c) {
  Builder& b = c.builder();
  const auto operand = [&](size_t i, const char* transposed) {
    return b.Add(
        Transpose{c.Int(transposed, 0) != 0 ? Extents{1, 0} : Extents{0, 1}},
        {c.input(i)});
  };
  // The factors are floats, also where the operands are integers.
  const DType dtype = c.type(c.input(0)).dtype;
  const bool plain = c.Float("alpha", 1) == 1 && c.Float("beta", 1) == 1;
  const auto scaled = [&](Value x, const char* factor) {
    if (!plain && !IsFloat(dtype)) x = b.CastTo(x, DType::kF64);
    return c.Float(factor, 1) == 1 ? x
                                   : b.Apply(Fn::kMul, x, c.Float(factor, 1));
  };
  const Value left = operand(0, "transA");
  const Value product = scaled(c.MatMul(left, operand(1, "transB")), "alpha");
  if (!c.input(2).valid() || c.Float("beta", 1) == 0)
    return b.CastTo(product, dtype);
  return b.CastTo(c.Apply(Fn::kAdd, {product, scaled(c.input(2), "beta")}),
                  dtype);
}

}  // namespace

Lowerings ReductionLowerings() {
  return {
      {"ArgMax", {1, ArgMax}},
      {"CumSum", {2, CumSumOp}},
      {"Gemm", {2, Gemm}},
      {"LayerNormalization", {2, LayerNormalization}},
      {"MatMul", {2, MatMulOp}},
      {"ReduceMax", Reducing(Reduction::kMax)},
      {"ReduceMean", Reducing(Reduction::kMean)},
      {"ReduceMin", Reducing(Reduction::kMin)},
      {"ReduceSum", Reducing(Reduction::kSum)},
      {"Softmax", {1, SoftmaxOp}},
  };
}

}  // namespace graft::onnx
