#include "graft/ir/dequantize.h"

#include <algorithm>
#include <bit>

#include "graft/ir/storage.h"
#include "graft/ir/support/arithmetic.h"
#include "graft/ir/support/status.h"
#include "graft/ir/tensor.h"

namespace graft {
namespace {

constexpr std::array<float, 8> kE2M1Values = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
constexpr std::array<float, 16> kIq4Values = {
    -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};

absl::Status CheckAttributes(const Dequantize& op) {
  const Range sizes{1, kMaxSymbolValue};
  if (!sizes.Contains(op.rows) || !sizes.Contains(op.depth) ||
      !sizes.Contains(op.group) || !Range{0, 255}.Contains(op.zero)) {
    return InvalidArgument(
        "rows {}, depth {}, group {} or zero {} is out of range", op.rows,
        op.depth, op.group, op.zero);
  }
  if (op.group != kChunkCodes / 2 && op.group % kChunkCodes != 0)
    return InvalidArgument("group {} is not 16 or a multiple of 32", op.group);
  const auto has = [&](GroupInput input) {
    return std::ranges::count(op.inputs, input);
  };
  for (const GroupInput input : op.inputs) {
    if (has(input) > 1) return InvalidArgument("has {} twice", Name(input));
    const int64_t span = op.SpanOf(input);
    if (!sizes.Contains(span) || span % op.group != 0)
      return InvalidArgument("outer_group {} is not a multiple of group {}",
                             span, op.group);
  }
  if (has(GroupInput::kOuterMinima) > has(GroupInput::kMinima))
    return InvalidArgument("has outer_minima without minima");
  if (op.to != DType::kI32 && !IsArithmeticFloat(op.to))
    return InvalidArgument("cannot give {}", Name(op.to));
  return absl::OkStatus();
}

bool HasWidth(Codebook codebook, int64_t bits) {
  if (codebook == Codebook::kInteger) return IsCodeWidth(bits);
  return bits == (codebook == Codebook::kE4M3 ? 8 : 4);
}

}  // namespace

float ValueOfCode(Codebook codebook, uint8_t code) {
  switch (codebook) {
    case Codebook::kE2M1:
      return (code & 8) != 0 ? -kE2M1Values[code & 7] : kE2M1Values[code & 7];
    case Codebook::kE4M3:
      return static_cast<float>(std::bit_cast<Float8>(code));
    case Codebook::kIq4:
      return kIq4Values[code & 15];
    case Codebook::kInteger:
      break;
  }
  return code;
}

absl::StatusOr<Type> Dequantize::Infer(OperandTypes operands) const {
  GRAFT_RETURN_IF_ERROR(CheckAttributes(*this));
  if (operands.size() != inputs.size() + 1) {
    return InvalidArgument("takes {} operands, not {}", inputs.size() + 1,
                           operands.size());
  }
  const Type& codes = operands[0];
  const auto own = codes.shape.end() - std::min(codes.rank(), kCodeAxes);
  const Extents extents =
      ConstantExtents({own, codes.shape.end()}).value_or(Extents());
  if (codes.dtype != DType::kU8 || extents.size() != kCodeAxes ||
      extents[3] < 1 || extents[0] != CeilDiv(rows, extents[3]) ||
      extents[1] != CeilDiv(depth, kChunkCodes) ||
      !HasWidth(codebook, extents[2]) || extents[4] != kStepCodes) {
    return InvalidArgument("{} are not the {} codes of {} rows of {}",
                           codes.ToString(), Name(codebook), rows, depth);
  }
  Type result{to, {codes.shape.begin(), own}};
  for (size_t i = 0; i < inputs.size(); ++i) {
    Shape shape = result.shape;
    shape.insert(shape.end(),
                 {extents[0], CeilDiv(depth, SpanOf(inputs[i])), extents[3]});
    const DType dtype = operands[i + 1].dtype;
    if (operands[i + 1].shape != shape || dtype == DType::kBool ||
        SizeOf(dtype) > (IsFloat(dtype) ? 4 : 1)) {
      return InvalidArgument(
          "the {} are {}, not {} of 8-bit integers or floats", Name(inputs[i]),
          operands[i + 1].ToString(), ToString(shape));
    }
    if (to == DType::kI32 &&
        (inputs[i] != GroupInput::kZeros || IsFloat(dtype)))
      return InvalidArgument("integers cannot have such {}", Name(inputs[i]));
  }
  result.shape.insert(result.shape.end(), {rows, depth});
  return result;
}

}  // namespace graft
