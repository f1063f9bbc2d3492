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
      {"GatherBlockQuantized", {OfPackedLookUp, 2}},
      {"MatMulBnb4", {OfPackedProduct}},
      {"MatMulNBits", {OfPackedProduct}},
      {"MoE", {OfFirst}},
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
