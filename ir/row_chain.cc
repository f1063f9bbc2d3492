#include "graft/ir/row_chain.h"

#include <algorithm>

namespace graft {

namespace {

Dim LastExtent(const Type& type) {
  return type.shape.empty() ? 1 : type.shape.back();
}

}  // namespace

bool IsShortSum(const Region& region, const Node& node) {
  const auto* op = node.As<Reduce>();
  if (op == nullptr || op->kind != Reduction::kSum ||
      !IsFloat(node.types[0].dtype))
    return false;
  const Dim& terms = region.type(node.operands[0]).shape[op->axis];
  return terms.is_constant() && Range{2, 16}.Contains(terms.offset());
}

bool IsRowLength(const Dim& length) {
  return length.is_constant() && Range{2, 16384}.Contains(length.offset());
}

bool IsRowOp(const Region& region, const Node& node) {
  const auto fits_f32 = [](DType dtype) {
    return dtype == DType::kF32 || IsHalf(dtype);
  };
  if (!node.Is<Elementwise>() && !node.Is<Cast>() && !node.Is<Reduce>())
    return false;
  const Type& operand = region.type(node.operands.back());
  const DType from = operand.dtype;
  const DType to = node.types[0].dtype;
  const auto is_byte = [](DType dtype) {
    return IsInteger(dtype) && SizeOf(dtype) == 1;
  };
  if (node.Is<Cast>() && !fits_f32(from)) {
    return from == DType::kI32
               ? to == DType::kF32
               : fits_f32(to) && (is_byte(from) || from == DType::kBool);
  }
  if (!fits_f32(from) || !(fits_f32(to) || is_byte(to) || to == DType::kBool))
    return false;
  const auto* reduce = node.As<Reduce>();
  return reduce == nullptr || ((reduce->kind == Reduction::kSum ||
                                reduce->kind == Reduction::kMean) &&
                               reduce->axis == operand.rank() - 1 &&
                               IsRowLength(operand.shape.back()));
}

Dim RowLength(const Region& region) {
  const Dim last = LastExtent(region.type(region.results[0]));
  Dim length = 1;
  for (const Node& node : region.nodes) {
    if (node.Is<Reduce>()) return LastExtent(region.type(node.operands[0]));
    if (!node.operands.empty() && LastExtent(node.types[0]) == 1 &&
        IsRowLength(last))
      length = last;
  }
  return length;
}

bool IsRowChain(const Region& region) {
  const Dim length = RowLength(region);
  return region.results.size() == 1 &&
         std::ranges::all_of(region.nodes, [&](const Node& node) {
           const Dim last = LastExtent(node.types[0]);
           if (length != 1 && last != 1 && last != length) return false;
           return node.Is<Parameter>() || IsRowOp(region, node) ||
                  (node.Is<Constant>() &&
                   ElementCount(node.types[0].shape) == 1);
         });
}

}  // namespace graft
