#include "graft/frontends/onnx/contrib_types.h"

namespace graft::onnx {
namespace {

using MaybeShape = std::optional<Shape>;

MaybeShape WithLast(Shape shape, const Dim& last) {
  if (shape.empty()) return std::nullopt;
  shape.back() = last;
  return shape;
}

MaybeShape OfFirst(const NodeContext&, OperandTypes x) { return x[0].shape; }

MaybeShape OfPackedProduct(const NodeContext& c, OperandTypes x) {
  return WithLast(x[0].shape, c.Int("N", 0));
}

MaybeShape OfQuantisedProduct(const NodeContext&, OperandTypes x) {
  if (x[0].rank() < 2 || x[1].rank() < 2) return std::nullopt;
  absl::StatusOr<Shape> shape =
      BroadcastShapes({x[0].shape.begin(), x[0].shape.end() - 2},
                      {x[1].shape.begin(), x[1].shape.end() - 2});
  if (!shape.ok()) return std::nullopt;
  shape->insert(shape->end(), {x[0].shape.end()[-2], x[1].shape.back()});
  return *shape;
}

MaybeShape OfQuantisedPair(const NodeContext&, OperandTypes x) {
  const absl::StatusOr<Shape> shape = BroadcastShapes(x[0].shape, x[3].shape);
  return shape.ok() ? MaybeShape(*shape) : std::nullopt;
}

MaybeShape OfQuantisedAttention(const NodeContext&, OperandTypes x) {
  if (x[1].rank() != 2) return std::nullopt;
  return WithLast(x[0].shape, FloorDiv(x[1].shape[1], 3));
}

// Bytes hold several elements of the last axis.
MaybeShape OfPackedLookUp(const NodeContext& c, OperandTypes x) {
  Shape shape = x[0].shape;
  const absl::StatusOr<int64_t> axis =
      ToAxis(c.Int("gather_axis", 0), shape.size());
  if (!axis.ok()) return std::nullopt;
  if (x[0].dtype == DType::kU8)
    shape.back() = FloorDiv(shape.back() * 8, c.Int("bits", 4));
  shape.insert(shape.erase(shape.begin() + *axis), x[1].shape.begin(),
               x[1].shape.end());
  return shape;
}

struct TypeRule {
  MaybeShape (*shape)(const NodeContext& c, OperandTypes x);
  size_t typed_as = 0;  // The input that has the output's element type.
};

}  // namespace

std::optional<Type> ContribType(std::string_view op, const NodeContext& c,
                                OperandTypes inputs) {
  static const std::map<std::string_view, TypeRule> kRules = {
      {"DequantizeLinear", {OfFirst, 1}},
      {"DynamicQuantizeMatMul", {OfQuantisedProduct, 2}},
      {"GatherBlockQuantized", {OfPackedLookUp, 2}},
      {"MatMulBnb4", {OfPackedProduct}},
      {"MatMulIntegerToFloat", {OfQuantisedProduct, 2}},
      {"MatMulNBits", {OfPackedProduct}},
      {"MoE", {OfFirst}},
      {"QAttention", {OfQuantisedAttention, 2}},
      {"QLinearAdd", {OfQuantisedPair, 3}},
      {"QLinearLeakyRelu", {OfFirst}},
      {"QLinearMul", {OfQuantisedPair, 3}},
      {"QLinearSigmoid", {OfFirst}},
      {"QLinearSoftmax", {OfFirst}},
      {"QMoE", {OfFirst}},
      {"QuantizeLinear", {OfFirst, 2}},
  };
  const auto found = kRules.find(op);
  if (found == kRules.end() || inputs.size() <= found->second.typed_as)
    return std::nullopt;
  MaybeShape shape = found->second.shape(c, inputs);
  if (!shape) return std::nullopt;
  return Type{inputs[found->second.typed_as].dtype, *std::move(shape)};
}

}  // namespace graft::onnx
