#include "graft/ir/size_checks.h"

#include "graft/ir/support/status.h"

namespace graft {

void SizeChecks::NoteSymbols(const Dim& dim) {
  for (const std::string& name : dim.Symbols())
    symbols_[name] = Dim::Symbol(name).Bounds(ranges_);
}

void SizeChecks::Require(const SizeCheck& check) {
  NoteSymbols(check.non_negative);
  if (!ProveLessEqual(0, check.non_negative, ranges_) &&
      required_.insert(check.non_negative.ToString()).second)
    checks_.push_back(check);
}

void SizeChecks::Require(const Node& node, const Dim& non_negative,
                         const std::string& otherwise) {
  Require({non_negative, node.ToString() + ": " + otherwise});
}

void SizeChecks::CheckNode(const Region& region, const Node& node) {
  for (const Region& inner : node.regions) {
    for (const Node& member : inner.nodes) CheckNode(inner, member);
  }
  Op attributes = node.op;
  ForEachDim(attributes, [&](Dim& dim) { NoteSymbols(dim); });
  for (const Dim& extent : node.types[0].shape)
    Require(node, extent, "the extent " + extent.ToString() + " is negative");
  if (const auto* op = node.As<Reshape>()) {
    const Shape& from = region.type(node.operands[0]).shape;
    const Dim surplus = ElementCount(from) - ElementCount(op->shape);
    for (const int sign : {1, -1}) {
      Require(node, surplus * sign,
              fmt::format("cannot reshape {} to {}", ToString(from),
                          ToString(op->shape)));
    }
  }
  if (const auto* op = node.As<Slice>()) {
    const Dim last = op->start + (op->length - 1) * op->step;
    const Dim& extent = region.type(node.operands[0]).shape[op->axis];
    const std::string outside = fmt::format(
        "{} entries from {} on are outside an axis of {}",
        op->length.ToString(), op->start.ToString(), extent.ToString());
    for (const Dim& margin : {op->step > 0 ? op->start : last,
                              extent - 1 - (op->step > 0 ? last : op->start)})
      Require(node, Max(margin, op->length * -1).Simplify(ranges_), outside);
  }
}

}  // namespace graft
