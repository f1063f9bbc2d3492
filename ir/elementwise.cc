#include "graft/ir/elementwise.h"

#include "graft/ir/support/status.h"

namespace graft {
namespace {

bool Accepts(Fn fn, DType dtype) {
  if (fn <= Fn::kIsNan || fn == Fn::kPow || IsInverse(fn))
    return IsFloat(dtype);
  if (IsBitwise(fn)) return IsInteger(dtype);
  if (fn == Fn::kNot || fn == Fn::kAnd || fn == Fn::kOr || fn == Fn::kXor)
    return dtype == DType::kBool;
  return dtype != DType::kBool || fn == Fn::kEq || fn == Fn::kNe ||
         fn == Fn::kSelect;
}

}  // namespace

absl::StatusOr<Type> Elementwise::Infer(OperandTypes operands) const {
  if (std::ssize(operands) != Arity(fn)) {
    return InvalidArgument("takes {} operands, not {}", Arity(fn),
                           operands.size());
  }
  Type result{operands.back().dtype, {}};
  if (!Accepts(fn, result.dtype))
    return InvalidArgument("does not take {}", Name(result.dtype));
  for (size_t i = 0; i < operands.size(); ++i) {
    const DType wanted =
        fn == Fn::kSelect && i == 0 ? DType::kBool : result.dtype;
    if (operands[i].dtype != wanted) {
      return InvalidArgument("operand {} is {}, not {}", i,
                             Name(operands[i].dtype), Name(wanted));
    }
    GRAFT_ASSIGN_OR_RETURN(result.shape,
                           BroadcastShapes(result.shape, operands[i].shape));
  }
  if (IsComparison(fn) || fn == Fn::kIsNan) result.dtype = DType::kBool;
  return result;
}

}  // namespace graft
