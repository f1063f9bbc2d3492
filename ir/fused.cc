#include "graft/ir/fused.h"

namespace graft {

Fusions AllFusions() {
  Fusions all;
  for (size_t i = 0; i < EnumNames(Fusion{}).size(); ++i)
    all.insert(static_cast<Fusion>(i));
  return all;
}

bool HasFewRows(const Type& rows) {
  const Dim count = ElementCount({rows.shape.begin(), rows.shape.end() - 1});
  return count.is_constant() && Range{1, kFewRows}.Contains(count.offset());
}

bool IsStaged(const Type& rows) {
  return HasFewRows(rows) &&
         ElementCount(rows.shape).offset() * SizeOf(rows.dtype) <= 32 << 10;
}

bool IsStreamable(const Type& weights) {
  if (weights.rank() != 2 || !ConstantExtents(weights.shape) ||
      !(IsHalf(weights.dtype) || weights.dtype == DType::kF32))
    return false;
  const int64_t column_bytes =
      weights.shape[0].offset() * SizeOf(weights.dtype);
  const Range sizes{1, INT32_MAX / 2};
  return sizes.Contains(column_bytes) &&
         sizes.Contains(weights.shape[1].offset()) &&
         column_bytes % kPieceBytes == 0;
}

bool IsBias(const Type& addend, const Dim& columns) {
  return addend.rank() > 0 && addend.shape.back() == columns &&
         ElementCount(addend.shape) == columns;
}

}  // namespace graft
