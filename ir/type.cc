#include "graft/ir/type.h"

#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"

namespace graft {

std::string ToString(const Shape& shape) {
  return "[" + Join(shape, ",") + "]";
}

std::string Type::ToString() const {
  return std::string(Name(dtype)) + graft::ToString(shape);
}

Dim ElementCount(const Shape& shape) {
  Dim count = 1;
  for (const Dim& extent : shape) count = count * extent;
  return count;
}

std::optional<std::vector<int64_t>> ConstantExtents(const Shape& shape) {
  std::vector<int64_t> extents;
  for (const Dim& extent : shape) {
    if (!extent.is_constant()) return std::nullopt;
    extents.push_back(extent.offset());
  }
  return extents;
}

absl::StatusOr<Shape> BroadcastShapes(const Shape& a, const Shape& b) {
  const Shape& shorter = a.size() < b.size() ? a : b;
  Shape result = a.size() < b.size() ? b : a;
  for (size_t i = 0; i < shorter.size(); ++i) {
    Dim& extent = result[result.size() - shorter.size() + i];
    if (extent == 1) {
      extent = shorter[i];
    } else if (shorter[i] != 1 && shorter[i] != extent) {
      return InvalidArgument("shapes {} and {} do not broadcast", ToString(a),
                             ToString(b));
    }
  }
  return result;
}

}  // namespace graft
