#include "graft/ir/linear_attention.h"

#include <cmath>

#include "graft/ir/support/status.h"

namespace graft {
namespace {

absl::Status CheckGate(std::string_view name, const Type& gate, DType dtype,
                       const Shape& whole) {
  const absl::StatusOr<Shape> joint = BroadcastShapes(gate.shape, whole);
  if ((gate.dtype == DType::kF32 || gate.dtype == dtype) &&
      gate.shape.size() == whole.size() && joint.ok() && *joint == whole)
    return absl::OkStatus();
  return InvalidArgument(
      "{} is {}, not f32 or {} of rank {} that broadcasts to {}", name,
      gate.ToString(), Name(dtype), whole.size(), ToString(whole));
}

absl::Status CheckTokens(const Type& q, const Type& k, const Type& v) {
  if (q.rank() != 4 || k.rank() != 4 || v.rank() != 4 || !IsFloat(q.dtype) ||
      k != Type{q.dtype, {q.shape[0], k.shape[1], q.shape[2], q.shape[3]}} ||
      v != Type{q.dtype, {q.shape[0], v.shape[1], q.shape[2], v.shape[3]}}) {
    return InvalidArgument(
        "query {}, key {} and value {} are not one float type with shapes "
        "[batch,query_heads,tokens,d], [batch,key_heads,tokens,d] and "
        "[batch,heads,tokens,dv]",
        q.ToString(), k.ToString(), v.ToString());
  }
  for (const auto& [name, type] : {std::pair("query", &q), {"key", &k}}) {
    if (!DivideExactly(v.shape[1], type->shape[1])) {
      return InvalidArgument("{} {} heads do not divide {} value heads",
                             type->shape[1].ToString(), name,
                             v.shape[1].ToString());
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<Type>> InferRecurrence(const LinearAttention& op,
                                                  OperandTypes operands) {
  const size_t least = op.state_operand();
  if (operands.size() != least && operands.size() != least + 1) {
    return InvalidArgument("the rule {} takes {} or {} operands, not {}",
                           Name(op.update_rule), least, least + 1,
                           operands.size());
  }
  if (!std::isfinite(op.scale))
    return InvalidArgument("scale {} is not finite", op.scale);
  if (op.epsilon != 0)
    return InvalidArgument("the rule {} takes no epsilon",
                           Name(op.update_rule));
  const Type& v = operands[2];
  GRAFT_RETURN_IF_ERROR(CheckTokens(operands[0], operands[1], v));
  const Dim& width = operands[0].shape[3];
  const Shape tokens(v.shape.begin(), v.shape.end() - 1);
  if (op.has_decay()) {
    const Type& decay = operands[LinearAttention::kDecayOperand];
    Shape whole = tokens;
    if (decay.rank() == 4) whole.push_back(width);
    GRAFT_RETURN_IF_ERROR(CheckGate("decay", decay, v.dtype, whole));
  }
  if (op.has_beta()) {
    GRAFT_RETURN_IF_ERROR(
        CheckGate("beta", operands[op.beta_operand()], v.dtype, tokens));
  }
  if (operands.size() == least) return std::vector{v};
  const Type state{DType::kF32, {v.shape[0], v.shape[1], width, v.shape[3]}};
  if (operands.back() != state) {
    return InvalidArgument("state is {}, not {}", operands.back().ToString(),
                           state.ToString());
  }
  return std::vector{v, state};
}

}  // namespace

UpdateRule RuleWith(bool decay, bool beta) {
  if (beta) return decay ? UpdateRule::kGatedDelta : UpdateRule::kDelta;
  return decay ? UpdateRule::kGated : UpdateRule::kLinear;
}

absl::StatusOr<std::vector<Type>> LinearAttention::Infer(
    OperandTypes operands) const {
  if (is_recurrence()) return InferRecurrence(*this, operands);
  if (operands.size() != 3 && operands.size() != 5)
    return InvalidArgument("takes 3 or 5 operands, not {}", operands.size());
  if (!std::isfinite(epsilon) || epsilon < 0) {
    return InvalidArgument("epsilon {} is not a finite, non-negative number",
                           epsilon);
  }
  if (scale != 1)
    return InvalidArgument("the rule {} takes no scale", Name(update_rule));
  GRAFT_ASSIGN_OR_RETURN(const Type output,
                         Attention{}.Infer(operands.first(3)));
  if (operands.size() == 3) return std::vector{output};
  const Shape& k = operands[1].shape;
  const Type state{DType::kF32, {k[0], k[1], k[3], output.shape[3]}};
  const Type normaliser{DType::kF32, {k[0], k[1], k[3]}};
  if (operands[3] != state || operands[4] != normaliser) {
    return InvalidArgument("state {} and normaliser {} are not {} and {}",
                           operands[3].ToString(), operands[4].ToString(),
                           state.ToString(), normaliser.ToString());
  }
  return std::vector{output, state, normaliser};
}

}  // namespace graft
