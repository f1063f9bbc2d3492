#include "graft/ir/ops.h"

#include <algorithm>
#include <numeric>

#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"

namespace graft {
namespace {

absl::Status CheckAxis(int64_t axis, const Type& type) {
  if (axis >= 0 && axis < type.rank()) return absl::OkStatus();
  return InvalidArgument("axis {} is outside rank {}", axis, type.rank());
}

absl::Status CheckNumeric(const Type& type) {
  if (type.dtype != DType::kBool) return absl::OkStatus();
  return InvalidArgument("does not take bool");
}

absl::Status CheckRanks(int64_t ranks) {
  if (Range{1, kMaxRanks}.Contains(ranks)) return absl::OkStatus();
  return InvalidArgument("ranks {} is not from 1 to {}", ranks, kMaxRanks);
}

}  // namespace

absl::StatusOr<Type> Size::Infer(OperandTypes) const {
  if (!value.valid()) return InvalidArgument("the size overflows");
  return Type{DType::kI64, {}};
}

absl::StatusOr<Type> Reshape::Infer(OperandTypes operands) const {
  const Dim gap = ElementCount(operands[0].shape) - ElementCount(shape);
  if (gap.is_constant() && gap != 0) {
    return InvalidArgument("cannot reshape {} to {}", operands[0].ToString(),
                           ToString(shape));
  }
  return Type{operands[0].dtype, shape};
}

absl::StatusOr<Type> Transpose::Infer(OperandTypes operands) const {
  std::vector<int64_t> axes(operands[0].rank());
  std::iota(axes.begin(), axes.end(), 0);
  if (!std::is_permutation(order.begin(), order.end(), axes.begin(),
                           axes.end())) {
    return InvalidArgument("[{}] is not an order of {} axes", Join(order, ","),
                           axes.size());
  }
  Type result{operands[0].dtype, {}};
  for (const int64_t axis : order)
    result.shape.push_back(operands[0].shape[axis]);
  return result;
}

absl::StatusOr<Type> Broadcast::Infer(OperandTypes operands) const {
  const absl::StatusOr<Shape> joint = BroadcastShapes(operands[0].shape, shape);
  if (!joint.ok() || *joint != shape) {
    return InvalidArgument("cannot broadcast {} to {}", operands[0].ToString(),
                           ToString(shape));
  }
  return Type{operands[0].dtype, shape};
}

absl::StatusOr<Type> Slice::Infer(OperandTypes operands) const {
  Type result = operands[0];
  GRAFT_RETURN_IF_ERROR(CheckAxis(axis, result));
  if (step == 0) return InvalidArgument("step is 0");
  const Dim& extent = result.shape[axis];
  for (const Dim& index : {start, start + (length - 1) * step}) {
    const bool known = length.is_constant() && length != 0 &&
                       index.is_constant() && extent.is_constant();
    if (!index.valid() ||
        (known && (index.offset() < 0 || index.offset() >= extent.offset()))) {
      return InvalidArgument("index {} is outside axis {} of {}",
                             index.ToString(), axis, result.ToString());
    }
  }
  result.shape[axis] = length;
  return result;
}

absl::StatusOr<Type> Concat::Infer(OperandTypes operands) const {
  if (operands.empty()) return InvalidArgument("takes at least one operand");
  Type result = operands[0];
  GRAFT_RETURN_IF_ERROR(CheckAxis(axis, result));
  for (const Type& operand : operands.subspan(1)) {
    Type fitted = operand;
    if (fitted.rank() == result.rank()) fitted.shape[axis] = result.shape[axis];
    if (fitted != result) {
      return InvalidArgument("cannot join {} and {} on axis {}",
                             operands[0].ToString(), operand.ToString(), axis);
    }
    result.shape[axis] = result.shape[axis] + operand.shape[axis];
  }
  return result;
}

absl::StatusOr<Type> Gather::Infer(OperandTypes operands) const {
  if (operands.size() < 2)
    return InvalidArgument("takes data and at least one index");
  const Type& data = operands[0];
  GRAFT_RETURN_IF_ERROR(CheckAxis(axis, data));
  const int64_t end = axis + std::ssize(operands) - 1;
  GRAFT_RETURN_IF_ERROR(CheckAxis(end - 1, data));
  Shape shape;
  for (const Type& index : operands.subspan(1)) {
    if (!IsInteger(index.dtype))
      return InvalidArgument("an index is {}, not an integer",
                             Name(index.dtype));
    GRAFT_ASSIGN_OR_RETURN(shape, BroadcastShapes(shape, index.shape));
  }
  shape.insert(shape.begin(), data.shape.begin(), data.shape.begin() + axis);
  shape.insert(shape.end(), data.shape.begin() + end, data.shape.end());
  return Type{data.dtype, shape};
}

absl::StatusOr<Type> Scatter::Infer(OperandTypes operands) const {
  const Type& data = operands[0];
  const Type& indices = operands[1];
  const Type& updates = operands[2];
  GRAFT_RETURN_IF_ERROR(CheckAxis(axis, data));
  if (kind != ScatterKind::kReplace) GRAFT_RETURN_IF_ERROR(CheckNumeric(data));
  Type fitted = updates;
  if (fitted.rank() == data.rank()) fitted.shape[axis] = data.shape[axis];
  if (fitted != data || !IsInteger(indices.dtype) ||
      indices.shape != updates.shape) {
    return InvalidArgument("indices {} and updates {} do not fit axis {} of {}",
                           indices.ToString(), updates.ToString(), axis,
                           data.ToString());
  }
  return data;
}

absl::StatusOr<Type> TopK::Infer(OperandTypes operands) const {
  Type result{DType::kI64, operands[0].shape};
  GRAFT_RETURN_IF_ERROR(CheckAxis(axis, result));
  GRAFT_RETURN_IF_ERROR(CheckNumeric(operands[0]));
  const Dim spare = result.shape[axis] - count;
  if (!spare.valid() || (spare.is_constant() && spare.offset() < 0)) {
    return InvalidArgument("axis {} of {} has fewer than {} elements", axis,
                           operands[0].ToString(), count.ToString());
  }
  result.shape[axis] = count;
  return result;
}

absl::StatusOr<Type> Reduce::Infer(OperandTypes operands) const {
  Type result = operands[0];
  GRAFT_RETURN_IF_ERROR(CheckAxis(axis, result));
  GRAFT_RETURN_IF_ERROR(CheckNumeric(result));
  if (kind == Reduction::kArgMax) result.dtype = DType::kI64;
  result.shape[axis] = 1;
  return result;
}

absl::StatusOr<Type> CumSum::Infer(OperandTypes operands) const {
  GRAFT_RETURN_IF_ERROR(CheckAxis(axis, operands[0]));
  GRAFT_RETURN_IF_ERROR(CheckNumeric(operands[0]));
  return operands[0];
}

absl::StatusOr<Type> AllReduce::Infer(OperandTypes operands) const {
  GRAFT_RETURN_IF_ERROR(CheckRanks(ranks));
  const DType dtype = operands[0].dtype;
  if (!IsArithmeticFloat(dtype) && dtype != DType::kI32 && dtype != DType::kI64)
    return InvalidArgument("does not take {}", Name(dtype));
  return operands[0];
}

absl::StatusOr<Type> AllGather::Infer(OperandTypes operands) const {
  Type result = operands[0];
  GRAFT_RETURN_IF_ERROR(CheckRanks(ranks));
  GRAFT_RETURN_IF_ERROR(CheckAxis(axis, result));
  if (result.rank() == kMaxRank)
    return InvalidArgument("takes a rank below {}", kMaxRank);
  result.shape[axis] = result.shape[axis] * ranks;
  return result;
}

absl::StatusOr<std::vector<Type>> Recurrence::Infer(
    OperandTypes operands) const {
  const Type& state = operands[kState];
  const Type& value = operands[kValue];
  if (state.rank() != 4 || value.rank() != 4 ||
      (state.dtype != DType::kF32 && state.dtype != DType::kF64)) {
    return InvalidArgument("state {} and value {} are not f32 or f64 of rank 4",
                           state.ToString(), value.ToString());
  }
  const Shape& s = state.shape;
  for (int i = kDecay; i < kArity; ++i) {
    const Type wanted{state.dtype,
                      {s[0], s[1], value.shape[2], s[i == kValue ? 3 : 2]}};
    if (operands[i] != wanted) {
      return InvalidArgument("operand {} is {}, not {}", i,
                             operands[i].ToString(), wanted.ToString());
    }
  }
  return std::vector{value, state};
}

absl::StatusOr<Type> Softmax::Infer(OperandTypes operands) const {
  GRAFT_RETURN_IF_ERROR(CheckAxis(axis, operands[0]));
  if (!IsFloat(operands[0].dtype))
    return InvalidArgument("does not take {}", Name(operands[0].dtype));
  return operands[0];
}

absl::StatusOr<Type> MatMul::Infer(OperandTypes operands) const {
  const Type& a = operands[0];
  const Type& b = operands[1];
  if (a.dtype != b.dtype || a.rank() < 2 || b.rank() < 2 ||
      a.shape.back() != b.shape[b.rank() - 2]) {
    return InvalidArgument("cannot multiply {} by {}", a.ToString(),
                           b.ToString());
  }
  GRAFT_RETURN_IF_ERROR(CheckNumeric(a));
  GRAFT_ASSIGN_OR_RETURN(Shape shape,
                         BroadcastShapes({a.shape.begin(), a.shape.end() - 2},
                                         {b.shape.begin(), b.shape.end() - 2}));
  shape.push_back(a.shape[a.rank() - 2]);
  shape.push_back(b.shape.back());
  return Type{a.dtype, shape};
}

}  // namespace graft
