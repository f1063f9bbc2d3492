#include "graft/passes/decoder/shift_register.h"

namespace graft {
namespace {

constexpr int64_t kMostEntries = 64;

// Where slices and concats have taken an entry of an axis from.
std::pair<Value, int64_t> SourceOfEntry(const Region& body, Value x,
                                        int64_t axis, int64_t entry) {
  while (true) {
    const Node& node = body.node(x);
    const auto* slice = node.As<Slice>();
    const auto* concat = node.As<Concat>();
    if (slice != nullptr && slice->axis == axis && slice->start.is_constant() &&
        ConstantExtents(body.type(node.operands[0]).shape)) {
      entry = slice->start.offset() + entry * slice->step;
      x = node.operands[0];
    } else if (concat != nullptr && concat->axis == axis) {
      for (const Value part : node.operands) {
        x = part;
        if (entry < body.type(part).shape[axis].offset()) break;
        entry -= body.type(part).shape[axis].offset();
      }
    } else {
      return {x, entry};
    }
  }
}

}  // namespace

std::optional<ShiftRegister> FindShiftRegister(const Region& body, Value past,
                                               Value present) {
  const Node& node = body.node(present);
  const std::optional<Extents> shape = ConstantExtents(body.type(past).shape);
  if (!shape || body.type(present) != body.type(past) ||
      !(node.Is<Slice>() || node.Is<Concat>()))
    return std::nullopt;
  const int64_t axis =
      node.Is<Slice>() ? node.As<Slice>()->axis : node.As<Concat>()->axis;
  const int64_t last = (*shape)[axis] - 1;
  if (last < 0 || last >= kMostEntries) return std::nullopt;
  for (int64_t entry = 0; entry < last; ++entry) {
    if (SourceOfEntry(body, present, axis, entry) != std::pair(past, entry + 1))
      return std::nullopt;
  }
  const Value input = SourceOfEntry(body, present, axis, last).first;
  if (body.type(input).shape[axis] != 1) return std::nullopt;
  return ShiftRegister{axis, input};
}

}  // namespace graft
