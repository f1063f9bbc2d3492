#include "graft/ir/sample.h"

#include "graft/ir/support/status.h"

namespace graft {

absl::StatusOr<Type> Sample::Infer(OperandTypes operands) const {
  if (operands.size() != kMinP && operands.size() != kMinP + 1)
    return InvalidArgument("takes 6 or 7 operands, not {}", operands.size());
  const Type& logits = operands[kLogits];
  if (logits.rank() != 2 ||
      (!IsHalf(logits.dtype) && logits.dtype != DType::kF32) ||
      (logits.shape[1].is_constant() &&
       logits.shape[1].offset() > kMaxSymbolValue)) {
    return InvalidArgument(
        "the logits are {}, not [rows,vocabulary] of f16, bf16 or f32 with at "
        "most {} tokens",
        logits.ToString(), kMaxSymbolValue);
  }
  for (int i = kTemperature; i < std::ssize(operands); ++i) {
    const Type wanted{i < kTopK || i == kMinP ? DType::kF32 : DType::kI64,
                      {logits.shape[0]}};
    if (operands[i] != wanted) {
      return InvalidArgument("operand {} is {}, not {}", i,
                             operands[i].ToString(), wanted.ToString());
    }
  }
  if (!offset.valid()) return InvalidArgument("the offset overflows");
  return Type{DType::kI64, {logits.shape[0]}};
}

}  // namespace graft
