#include "graft/passes/recognition/operands.h"

#include <cmath>

namespace graft {
namespace {

// Keeps the pass linear when many sites share one long chain.
constexpr size_t kMaxPath = 64;

bool IsOrdinaryFloat(DType dtype) {
  return IsHalf(dtype) || dtype == DType::kF32;
}

}  // namespace

std::optional<double> UniformConstant(const Region& region, Value value) {
  const Node* node = &region.node(value);
  for (size_t step = 0;
       step < kMaxPath && (node->Is<Broadcast>() || node->Is<Reshape>());
       ++step) {
    node = &region.node(node->operands[0]);
  }
  const auto* constant = node->As<Constant>();
  if (constant == nullptr || constant->value.size() != 1) return std::nullopt;
  return constant->value.GetDouble(0);
}

std::optional<Scaling> AsScaling(const Region& region, const Node& node) {
  std::optional<Scaling> scaling;
  if (node.Is(Fn::kNeg)) {
    scaling = {node.operands[0], -1};
  } else if (node.Is(Fn::kMul) || node.Is(Fn::kDiv)) {
    if (const std::optional<double> right =
            UniformConstant(region, node.operands[1])) {
      scaling = {node.operands[0], node.Is(Fn::kMul) ? *right : 1 / *right};
    } else if (const std::optional<double> left =
                   UniformConstant(region, node.operands[0]);
               left && node.Is(Fn::kMul)) {
      scaling = {node.operands[1], *left};
    }
  }
  return scaling && IsFloat(node.types[0].dtype) &&
                 std::isfinite(scaling->factor)
             ? scaling
             : std::nullopt;
}

bool IsPrecisionCast(const Region& region, const Node& node) {
  return node.Is<Cast>() && IsOrdinaryFloat(node.types[0].dtype) &&
         IsOrdinaryFloat(region.type(node.operands[0]).dtype);
}

Source TraceSource(const Region& region, FactorTable& factors,
                   const Mapped& operand, Scales scales) {
  const DType wanted = region.type(operand.value).dtype;
  Source best{operand};
  for (Source at = best; at.path.size() < kMaxPath;) {
    const Node& node = region.node(at.origin.value);
    const std::optional<Scaling> scaling =
        scales == Scales::kCollect ? AsScaling(region, node) : std::nullopt;
    if (!scaling && !node.Is<Reshape>() && !node.Is<Transpose>() &&
        !node.Is<Broadcast>() && !IsPrecisionCast(region, node))
      break;
    const Value next = scaling ? scaling->operand : node.operands[0];
    const Type& type = region.type(next);
    std::optional<IndexMap> map =
        factors.ToOperand(node, at.origin.map, type.shape);
    if (!map) break;
    at.path.push_back(at.origin.value.node);
    at.origin = {next, *std::move(map)};
    if (scaling) at.scale *= scaling->factor;
    // A value that was rounded on its way is not one that was not.
    const bool rounded = node.Is<Cast>() &&
                         node.types[0].dtype != DType::kF32 &&
                         node.types[0].dtype != wanted;
    if (rounded) break;
    if (type.dtype == wanted || (wanted == DType::kF32 && IsHalf(type.dtype)))
      best = at;
  }
  return best;
}

}  // namespace graft
