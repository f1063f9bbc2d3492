// Products and convolutions of 8-bit integers, whose sums are exact.
#include "graft/frontends/onnx/delegate.h"
#include "graft/frontends/onnx/microsoft/projections.h"
#include "graft/frontends/onnx/quantised/stored.h"

namespace graft::onnx {
namespace {

// Integers, less a zero point that may be invalid, in a type that sums them
// exactly.
Formula Centred(NodeContext& c, Value x, Value zero) {
  const Formula wide = Formula(c, x).As(DType::kF64);
  return zero.valid() ? wide - wide.Like(zero).As(DType::kF64) : wide;
}

// A vector of numbers, one for each row.
Value ByRow(NodeContext& c, Value numbers) {
  return numbers.valid() && c.rank(numbers) == 1 && c.extent(numbers, 0) != 1
             ? c.WithAxis(numbers, 1)
             : numbers;
}

// The right side is these inputs.
struct RightSide {
  size_t codes;
  size_t zero;
  bool transposed = false;
};

// A packed product takes rows of i8, so what their zero point adds is worked
// out apart, from a row of ones.
Result IntegerProduct(NodeContext& c, Value a, Value a_zero, RightSide b) {
  if (!c.has(b.codes)) return InvalidArgument("input {} is missing", b.codes);
  a_zero = ByRow(c, a_zero);
  GRAFT_ASSIGN_OR_RETURN(
      const std::optional<Value> packed,
      IntegerWeights(c, b.codes, b.zero, b.transposed ? 1 : 0));
  const auto oriented = [&](Value x) {
    return b.transposed ? c.MoveAxis(x, 0, 1) : x;
  };
  const DType own = c.dtype(a);
  if (!packed || c.rank(a) < 2 || (own != DType::kU8 && own != DType::kI8)) {
    const Value product =
        LowerAs(c, "MatMul",
                {Centred(c, a, a_zero),
                 Centred(c, oriented(c.input(b.codes)), c.input(b.zero))});
    return Value(Formula(c, product).As(DType::kI64).As(DType::kI32));
  }
  const Value weights = oriented(*packed);
  const double shift = own == DType::kU8 ? 128 : 0;
  Formula rows(c, a);
  if (shift != 0) rows = (rows.As(DType::kF32) - shift).As(DType::kI8);
  if (shift == 0 && !a_zero.valid())
    return Value(rows.As(DType::kI32).Times(weights));
  Shape shape = rows.shape();
  const Dim count = ElementCount({shape.begin(), shape.end() - 1});
  const Value ones = c.Filled({DType::kI8, {1, shape.back()}}, 1);
  const Formula all =
      rows.Like(c.Join({rows.Reshaped({count, shape.back()}), ones}, 0))
          .As(DType::kI32)
          .Times(weights);
  shape.back() = all.extent(1);
  const Formula rest = a_zero.valid() ? shift - all.Like(a_zero).As(DType::kI32)
                                      : all.Like(shift);
  return Value(all.Part(0, 0, count).Reshaped(shape) +
               rest * all.Part(0, count, 1));
}

Result MatMulInteger(NodeContext& c) {
  return IntegerProduct(c, c.input(0), c.input(2), {1, 3});
}

Formula Scaled(NodeContext& c, Value sums, Value a_scale, Value b_scale) {
  const auto wide = [&](Value x) { return Formula(c, x).As(DType::kF32); };
  return wide(sums) * (wide(ByRow(c, a_scale)) * wide(b_scale));
}

Result QLinearMatMul(NodeContext& c) {
  GRAFT_ASSIGN_OR_RETURN(const Value sums,
                         IntegerProduct(c, c.input(0), c.input(2), {3, 5}));
  const Formula scale = Formula::WideInput(c, 4) / Formula::WideInput(c, 6);
  return Quantized(c, Scaled(c, sums, c.input(1), scale), c.input(7),
                   c.dtype(c.input(7)));
}

Value Biased(NodeContext& c, Formula y, size_t bias) {
  return c.has(bias) ? y + Formula::Input(c, bias).As(y.dtype()) : y;
}

Result MatMulIntegerToFloat(NodeContext& c) {
  GRAFT_ASSIGN_OR_RETURN(const Value sums,
                         IntegerProduct(c, c.input(0), c.input(4), {1, 5}));
  return c.builder().CastTo(
      Biased(c, Scaled(c, sums, c.input(2), c.input(3)), 6),
      c.dtype(c.input(2)));
}

Result DynamicQuantizeMatMul(NodeContext& c) {
  const Value a = LowerWith(c, "DynamicQuantizeLinear", {c.input(0)}, {});
  GRAFT_RETURN_IF_ERROR(c.builder().status());
  const std::vector<Value> scale_and_zero =
      std::exchange(c.further_outputs(), {});
  GRAFT_ASSIGN_OR_RETURN(const Value sums,
                         IntegerProduct(c, a, scale_and_zero[1], {1, 3}));
  return Biased(c, Scaled(c, sums, scale_and_zero[0], c.input(2)), 4);
}

Result QGemm(NodeContext& c) {
  const Value a = c.Flag("transA") ? c.MoveAxis(c.input(0), 0, 1) : c.input(0);
  GRAFT_ASSIGN_OR_RETURN(
      const Value sums,
      IntegerProduct(c, a, c.input(2), {3, 5, c.Flag("transB")}));
  const Formula scale = Formula::Input(c, 4) * c.Float("alpha", 1);
  const Value total = Biased(c, {c, sums}, 6);
  if (!c.has(7)) return Value(Scaled(c, total, c.input(1), scale));
  return Quantized(c, Scaled(c, total, c.input(1), scale / c.input(7)),
                   c.input(8), c.dtype(c.input(0)));
}

Result QAttention(NodeContext& c) {
  GRAFT_ASSIGN_OR_RETURN(const Value sums,
                         IntegerProduct(c, c.input(0), c.input(6), {1, 7}));
  const Value projections =
      Scaled(c, sums, c.input(3), c.input(4)).As(c.dtype(c.input(2)));
  NodeContext inner =
      c.For({.opset = c.opset(),
             .attributes = c.attributes(),
             .inputs = {projections, {}, c.input(2), c.input(5), c.input(8)},
             .outputs = {true, c.wants(1)},
             .name = c.name()});
  const Result y = AttendToProjections(inner, projections);
  c.further_outputs() = inner.further_outputs();
  return y;
}

// A number for each filter, on `axis` of a tensor of this rank.
Value ByFilter(NodeContext& c, Value numbers, int64_t rank, int64_t axis) {
  if (!numbers.valid() || rank <= axis) return numbers;
  Shape shape(rank, 1);
  shape[axis] = ElementCount(c.shape(numbers));
  return c.builder().ReshapeTo(numbers, shape);
}

Formula IntegerConvolution(NodeContext& c, Value x, Value x_zero, Value filters,
                           Value zeros, Value bias) {
  std::vector<Value> inputs = {
      Centred(c, x, x_zero),
      Centred(c, filters, ByFilter(c, zeros, c.rank(filters), 0))};
  if (bias.valid()) inputs.push_back(Centred(c, bias, {}));
  return {c, LowerAs(c, "Conv", inputs)};
}

Result ConvInteger(NodeContext& c) {
  return Value(
      IntegerConvolution(c, c.input(0), c.input(2), c.input(1), c.input(3), {})
          .As(DType::kI64)
          .As(DType::kI32));
}

Result QLinearConv(NodeContext& c) {
  const int64_t rank = c.rank(c.input(0));
  const int64_t channels = c.Flag("channels_last") ? rank - 1 : 1;
  const Formula sums =
      IntegerConvolution(c, c.MoveAxis(c.input(0), channels, 1), c.input(2),
                         c.input(3), c.input(5), c.input(8));
  const Formula scale =
      Formula::Input(c, 1) * ByFilter(c, c.input(4), rank, 1) / c.input(6);
  return c.MoveAxis(Quantized(c, sums.As(DType::kF32) * scale, c.input(7),
                              c.dtype(c.input(7))),
                    1, channels);
}

}  // namespace

Lowerings IntegerLowerings() {
  return {
      {"ConvInteger", {2, ConvInteger}},
      {"MatMulInteger", {2, MatMulInteger}},
      {"QLinearConv", {8, QLinearConv}},
      {"QLinearMatMul", {8, QLinearMatMul}},
      {"com.microsoft.DynamicQuantizeMatMul", {3, DynamicQuantizeMatMul}},
      {"com.microsoft.MatMulIntegerToFloat", {4, MatMulIntegerToFloat}},
      {"com.microsoft.QAttention", {5, QAttention}},
      {"com.microsoft.QGemm", {6, QGemm}},
      {"com.microsoft.QLinearConv", {8, QLinearConv}},
  };
}

}  // namespace graft::onnx
