#include "graft/ir/control.h"

#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"

namespace graft {

absl::StatusOr<Type> Measure::Infer(OperandTypes operands) const {
  if (!IsInteger(operands[0].dtype) || operands[0].rank() != 0)
    return InvalidArgument("{} is not an integer scalar",
                           operands[0].ToString());
  if (!size.valid()) return InvalidArgument("the size overflows");
  return Type{DType::kI64, {}};
}

absl::Status BindSize(const Dim& size, int64_t value,
                      const SymbolRanges& ranges, SymbolValues& sizes) {
  if (const std::string* name = size.AsSymbol();
      name != nullptr && !sizes.contains(*name)) {
    if (const Range range = size.Bounds(ranges); !range.Contains(value)) {
      return OutOfRange("the size {} is {}, but must be in {}", size.ToString(),
                        value, range.ToString());
    }
    sizes.emplace(*name, value);
    return absl::OkStatus();
  }
  const std::optional<int64_t> known = size.Evaluate(sizes);
  if (known == value) return absl::OkStatus();
  if (!known)
    return InvalidArgument("nothing gives the size {}", size.ToString());
  return InvalidArgument(
      "a size is {}, but the model needs it to be {}{}", value, size.ToString(),
      size.is_constant() ? "" : fmt::format(", here {}", *known));
}

absl::Status BindShapes(std::span<const Type> types,
                        std::span<const Extents> shapes,
                        const SymbolRanges& ranges, SymbolValues& sizes) {
  for (const bool lone : {true, false}) {
    for (size_t i = 0; i < types.size(); ++i) {
      for (int axis = 0; axis < types[i].rank(); ++axis) {
        const Dim& extent = types[i].shape[axis];
        if ((extent.AsSymbol() != nullptr) != lone) continue;
        const absl::Status status =
            BindSize(extent, shapes[i][axis], ranges, sizes);
        if (status.ok()) continue;
        return In(fmt::format("shape [{}] as {}", Join(shapes[i], ","),
                              types[i].ToString()),
                  status);
      }
    }
  }
  return absl::OkStatus();
}

}  // namespace graft
