#include "graft/passes/decoder/history.h"

#include <algorithm>

#include "graft/passes/decoder/binding.h"

namespace graft {
namespace {

// The axis that holds the tokens, and its steps from one to the next.
struct TokenPlace {
  int64_t axis = 0;
  int64_t step = 1;
};

Dim CountAfter(const Shape& shape, int64_t axis) {
  return ElementCount({shape.begin() + axis + 1, shape.end()});
}

std::optional<int64_t> AxisOfTokens(const Shape& shape) {
  const auto grows = [](const Dim& extent) { return extent.Uses(kPastSymbol); };
  if (std::ranges::count_if(shape, grows) != 1) return std::nullopt;
  return std::ranges::find_if(shape, grows) - shape.begin();
}

std::optional<TokenPlace> PlaceOfTokens(const Shape& shape, int64_t stride) {
  const std::optional<int64_t> axis = AxisOfTokens(shape);
  if (!axis) return std::nullopt;
  const std::optional<Dim> step =
      DivideExactly(Dim(stride), CountAfter(shape, *axis));
  if (!step || !step->is_constant() || *step == 0) return std::nullopt;
  const std::optional<Dim> runs =
      DivideExactly(shape[*axis], (Dim::Symbol(kPastSymbol) + 1) * *step);
  if (!runs || !runs->is_constant()) return std::nullopt;
  return TokenPlace{*axis, step->offset()};
}

// Whether the op leaves each position of an operand's axis to itself.
bool KeepsAxis(const Node& node, size_t operand, int64_t rank, int64_t axis) {
  if (node.Is<MatMul>()) return axis != rank - (operand == 0 ? 1 : 2);
  if (const auto* op = node.As<Slice>())
    return op->axis != axis && !op->start.Uses(kPastSymbol);
  if (const auto* op = node.As<Concat>()) return op->axis != axis;
  if (const auto* op = node.As<Reduce>()) return op->axis != axis;
  return node.Is<Elementwise>() || node.Is<Cast>() || node.Is<Transpose>() ||
         node.Is<Broadcast>();
}

}  // namespace

HistoryStride StrideOfAxis(const Shape& shape, int64_t axis) {
  const Dim stride = CountAfter(shape, axis);
  if (!stride.is_constant() || AxisOfTokens(shape) != axis ||
      shape[axis] != Dim::Symbol(kPastSymbol) + 1)
    return std::nullopt;
  return stride.offset();
}

HistoryStride StrideOfResult(const Region& region, const Node& node,
                             std::span<const HistoryStride> operands) {
  const Shape& shape = node.types[0].shape;
  const std::optional<int64_t> axis = AxisOfTokens(shape);
  if (!axis || !CountAfter(shape, *axis).is_constant()) return std::nullopt;
  if (node.Is<Iota>()) return StrideOfAxis(shape, 0);
  if (node.Is<Reshape>()) {
    return operands[0] && PlaceOfTokens(shape, *operands[0]) ? operands[0]
                                                             : std::nullopt;
  }
  // A running sum over the tokens looks at none that comes later.
  if (const auto* op = node.As<CumSum>())
    return operands[0] == StrideOfAxis(shape, op->axis) ? operands[0]
                                                        : std::nullopt;
  std::optional<int64_t> step;
  for (size_t i = 0; i < operands.size(); ++i) {
    if (!operands[i]) continue;
    const Type& type = region.type(node.operands[i]);
    const auto place = PlaceOfTokens(type.shape, *operands[i]);
    if (!place || !KeepsAxis(node, i, type.rank(), place->axis) ||
        step.value_or(place->step) != place->step)
      return std::nullopt;
    step = place->step;
  }
  // Every token gets the same of what is stretched over them.
  if (!step) return node.Is<Broadcast>() ? StrideOfAxis(shape, *axis) : step;
  return *step * CountAfter(shape, *axis).offset();
}

}  // namespace graft
