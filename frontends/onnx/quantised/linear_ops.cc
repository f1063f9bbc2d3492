// The ops that quantise and dequantise, and those that are a float op between
// the two.
#include "graft/frontends/onnx/delegate.h"
#include "graft/frontends/onnx/quantised/stored.h"
#include "graft/frontends/quantised/ggml_blocks.h"
#include "graft/ir/support/text.h"

namespace graft::onnx {
namespace {

Granularity StatedGranularity(const NodeContext& c) {
  return {c.Int("axis", 1), c.Int("block_size", 0)};
}

Result DequantizeLinear(NodeContext& c) {
  return Dequantized(c, 0, 1, 2, StatedGranularity(c));
}

Result QuantizeLinear(NodeContext& c) {
  DType to = c.has(2) ? c.dtype(c.input(2)) : DType::kU8;
  DType precision = c.dtype(c.input(1));
  for (const auto& [name, dtype] :
       {std::pair("output_dtype", &to), {"precision", &precision}}) {
    if (c.Int(name, 0) == 0) continue;
    GRAFT_ASSIGN_OR_RETURN(*dtype, ToDType(c.Int(name, 0)));
  }
  if (IsFloat(to) && c.Int("saturate", 1) == 0)
    return Unimplemented("fp8 that does not saturate is not supported");
  if (!IsFloat(precision)) precision = DType::kF64;
  const Formula x = Formula::Input(c, 0).As(precision);
  GRAFT_ASSIGN_OR_RETURN(const Value scale,
                         Aligned(c, c.input(1), x, StatedGranularity(c)));
  GRAFT_ASSIGN_OR_RETURN(
      const Value zero,
      c.has(2) ? Aligned(c, c.input(2), x, StatedGranularity(c)) : Value{});
  return Quantized(c, x / x.Like(scale).As(precision), zero, to);
}

Result DynamicQuantizeLinear(NodeContext& c) {
  constexpr double kSteps = 255;
  const Formula x = Formula::Input(c, 0);
  // Rows first, as they can be shared out.
  const auto extreme = [&](Reduction kind, Fn with_zero) {
    Formula found = x;
    for (int64_t axis = c.rank(x); axis-- > 0;)
      found = x.Like(c.Reduced(found, kind, {axis}));
    return found.Reshaped({}).Apply(with_zero, 0);
  };
  const Formula least = extreme(Reduction::kMin, Fn::kMin);
  const Formula range = extreme(Reduction::kMax, Fn::kMax) - least;
  const Formula scale = (range / kSteps).If(range.Apply(Fn::kNe, 0), 1);
  const Value zero = Quantized(c, 0 - least / scale, {}, DType::kU8);
  const Value y = Quantized(c, x / scale, zero, DType::kU8);
  c.further_outputs() = {scale, zero};
  return y;
}

Result DequantizePacked(NodeContext& c) {
  const std::string stated = c.String("format", "");
  std::string_view format = stated;
  if (!format.starts_with("gguf:"))
    return Unimplemented("the format {} is not supported", Quote(stated));
  format.remove_prefix(format.find(':') + 1);
  GRAFT_ASSIGN_OR_RETURN(const Stored bytes, ConstantInput(c, 0));
  GRAFT_ASSIGN_OR_RETURN(
      const DType dtype,
      ToDType(c.Int("output_dtype", ToElementType(DType::kF32))));
  if (!IsArithmeticFloat(dtype))
    return InvalidArgument("cannot dequantise to {}", Name(dtype));
  GRAFT_ASSIGN_OR_RETURN(
      Tensor weights,
      quantised::FromBlocks(format, bytes.data, dtype, c.IntList("shape"),
                            /*narrows=*/false));
  c.tensors().NotePacked(bytes.data);
  return c.builder().Add(Constant{std::move(weights)});
}

// With the scale at that input, and any zero point after it.
Result Requantized(NodeContext& c, Value y, size_t scale, DType to) {
  if (!c.has(scale)) return InvalidArgument("input {} is missing", scale);
  return Quantized(c, Formula(c, y) / c.input(scale), c.input(scale + 1), to);
}

// Each of the op's operands is three inputs, from the first on.
Lowering BetweenScales(const std::string& type, size_t operands) {
  return {2, [type, operands](NodeContext& c) -> Result {
            std::vector<Value> inputs(operands);
            for (size_t i = 0; i < operands; ++i) {
              GRAFT_ASSIGN_OR_RETURN(
                  inputs[i], Dequantized(c, 3 * i, 3 * i + 1, 3 * i + 2));
            }
            const int64_t last = c.rank(inputs[0]) - 1;
            const bool moves = c.Flag("channels_last");
            if (moves) inputs[0] = c.MoveAxis(inputs[0], last, 1);
            const Value y = LowerAs(c, type, inputs);
            return Requantized(c, moves ? c.MoveAxis(y, 1, last) : y,
                               3 * operands, c.dtype(c.input(0)));
          }};
}

Result QLinearSoftmax(NodeContext& c) {
  GRAFT_ASSIGN_OR_RETURN(const Value x, Dequantized(c, 0, 1, 2));
  const bool flattens = c.Int("opset", 13) < 13;
  GRAFT_ASSIGN_OR_RETURN(const int64_t axis,
                         ToAxis(c.Int("axis", -1), c.rank(x)));
  const Shape shape = c.shape(x);
  Shape rows(shape.begin(), shape.begin() + axis);
  rows.push_back(ElementCount({shape.begin() + axis, shape.end()}));
  Builder& b = c.builder();
  const Value y =
      b.Add(Softmax{axis}, {b.ReshapeTo(x, flattens ? rows : shape)});
  return Requantized(c, b.ReshapeTo(y, shape), 3, c.dtype(c.input(0)));
}

Result QLinearConcat(NodeContext& c) {
  std::vector<Value> parts;
  for (size_t i = 2; i < c.inputs().size(); i += 3) {
    GRAFT_ASSIGN_OR_RETURN(parts.emplace_back(),
                           Dequantized(c, i, i + 1, i + 2));
  }
  return Requantized(c, LowerAs(c, "Concat", parts), 0, c.dtype(c.input(2)));
}

Result QLinearWhere(NodeContext& c) {
  GRAFT_ASSIGN_OR_RETURN(const Value x, Dequantized(c, 1, 2, 3));
  GRAFT_ASSIGN_OR_RETURN(const Value y, Dequantized(c, 4, 5, 6));
  return Requantized(c, Formula(c, x).If(c.input(0), y), 7,
                     c.dtype(c.input(1)));
}

Result QEmbedLayerNormalization(NodeContext& c) {
  constexpr size_t kTables = 5;
  constexpr size_t kFirstScale = 8;
  std::vector<Value> inputs = {c.input(0), c.input(1)};
  for (size_t i = 0; i < kTables; ++i) {
    GRAFT_ASSIGN_OR_RETURN(inputs.emplace_back(),
                           c.has(2 + i) ? Dequantized(c, 2 + i, kFirstScale + i,
                                                      kFirstScale + kTables + i)
                                        : Value{});
  }
  inputs.push_back(c.input(2 + kTables));
  return LowerAs(c, "com.microsoft.EmbedLayerNormalization", inputs);
}

// Its weights are transposed. The rows stay floats.
Result DynamicQuantizeLstm(NodeContext& c) {
  constexpr size_t kFirstScale = 8;
  std::vector<Value> inputs = c.inputs();
  inputs.resize(kFirstScale);
  for (const size_t i : {1, 2}) {
    const size_t scale = kFirstScale + 2 * (i - 1);
    if (!c.has(scale + 1) || !c.has(scale))
      return InvalidArgument("the scales or the zero points are missing");
    const auto of_columns = [&](size_t input) {
      const Formula numbers = Formula::Input(c, input).As(DType::kF32);
      return numbers.Reshaped(
          {numbers.extent(0), 1, c.rank(numbers) > 1 ? numbers.extent(1) : 1});
    };
    inputs[i] =
        ((Formula::Input(c, i).As(DType::kF32) - of_columns(scale + 1)) *
         of_columns(scale))
            .Moved(2, 1);
  }
  return LowerAs(c, "LSTM", inputs);
}

}  // namespace

Lowerings QuantisingLowerings() {
  const Lowering dequantize{2, DequantizeLinear, false, true};
  return {
      {"DequantizeLinear", dequantize},
      {"DequantizePacked", {1, DequantizePacked}},
      {"DynamicQuantizeLinear", {1, DynamicQuantizeLinear}},
      {"QuantizeLinear", {2, QuantizeLinear}},
      {"com.microsoft.DequantizeLinear", dequantize},
      {"com.microsoft.DynamicQuantizeLSTM", {3, DynamicQuantizeLstm}},
      {"com.microsoft.QEmbedLayerNormalization", {1, QEmbedLayerNormalization}},
      {"com.microsoft.QLinearAdd", BetweenScales("Add", 2)},
      {"com.microsoft.QLinearAveragePool", BetweenScales("AveragePool", 1)},
      {"com.microsoft.QLinearConcat", {3, QLinearConcat}},
      {"com.microsoft.QLinearGlobalAveragePool",
       BetweenScales("GlobalAveragePool", 1)},
      {"com.microsoft.QLinearLeakyRelu", BetweenScales("LeakyRelu", 1)},
      {"com.microsoft.QLinearMul", BetweenScales("Mul", 2)},
      {"com.microsoft.QLinearSigmoid", BetweenScales("Sigmoid", 1)},
      {"com.microsoft.QLinearSoftmax", {2, QLinearSoftmax}},
      {"com.microsoft.QLinearWhere", {3, QLinearWhere}},
      {"com.microsoft.QuantizeLinear", {2, QuantizeLinear}},
  };
}

}  // namespace graft::onnx
