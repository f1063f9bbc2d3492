#include "graft/ir/linear_attention.h"

#include <cmath>

#include "graft/ir/support/status.h"

namespace graft {

absl::StatusOr<std::vector<Type>> LinearAttention::Infer(
    OperandTypes operands) const {
  if (operands.size() != 3 && operands.size() != 5)
    return InvalidArgument("takes 3 or 5 operands, not {}", operands.size());
  if (!std::isfinite(epsilon) || epsilon < 0) {
    return InvalidArgument("epsilon {} is not a finite, non-negative number",
                           epsilon);
  }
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
