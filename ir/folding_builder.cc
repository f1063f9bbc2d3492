#include "graft/ir/folding_builder.h"

#include "graft/ir/support/status.h"
#include "graft/ir/text/attribute_printer.h"

namespace graft {
namespace {

// Equal for nodes that are sure to compute the same value.
std::string Identity(const Node& node) {
  std::string key(OpName(node.op));
  key += PrintAttributes(node.op, [](const Tensor& tensor) {
    return tensor.size() > kMaxKnownElements ? fmt::format("{}", tensor.data())
                                             : std::string(tensor.bytes());
  });
  for (const Value operand : node.operands)
    key += fmt::format(" {}#{}", operand.node, operand.index);
  return key;
}

}  // namespace

const KnownTensor* FoldingBuilder::Known(Value value) const {
  const auto found = known_.find(value.node);
  return found == known_.end() ? nullptr : &found->second;
}

std::optional<KnownTensor> FoldingBuilder::Evaluate(const Node& node) const {
  std::vector<const KnownTensor*> operands;
  for (const Value operand : node.operands) {
    if (operands.emplace_back(Known(operand)) == nullptr) return std::nullopt;
  }
  return EvaluateKnown(node, operands, ranges_);
}

std::optional<Value> FoldingBuilder::SliceOfConcat(const Slice& slice,
                                                   const Node& concat) const {
  if (concat.As<Concat>()->axis != slice.axis || slice.step != 1)
    return std::nullopt;
  Dim start;
  for (const Value part : concat.operands) {
    const Dim& length = type(part).shape[slice.axis];
    if (start == slice.start && length == slice.length) return part;
    start = start + length;
  }
  return std::nullopt;
}

std::optional<Value> FoldingBuilder::Shortcut(const Node& node) {
  if (node.operands.size() != 1) return std::nullopt;
  const Value input = node.operands[0];
  const Node& producer = region().node(input);
  const auto* slice = node.As<Slice>();
  if (node.types[0] == type(input) &&
      (node.Is<Cast>() || node.Is<Reshape>() || node.Is<Broadcast>() ||
       node.Is<Concat>() ||
       (slice != nullptr && slice->start == 0 && slice->step == 1))) {
    return input;
  }
  if (slice != nullptr && producer.Is<Concat>())
    return SliceOfConcat(*slice, producer);
  if (node.Is<Reshape>() && producer.Is<Reshape>())
    return Add(node.op, producer.operands, node.name);
  if (const auto* transpose = node.As<Transpose>()) {
    std::vector<int64_t> order = transpose->order;
    if (std::is_sorted(order.begin(), order.end())) return input;
    if (const auto* earlier = producer.As<Transpose>()) {
      for (int64_t& axis : order) axis = earlier->order[axis];
      return Add(Transpose{order}, producer.operands, node.name);
    }
  }
  return std::nullopt;
}

std::vector<Value> FoldingBuilder::AddNode(Node node) {
  if (!Prepare(node)) return std::vector<Value>(1);
  if (node.Is<Parameter>() || node.Is<Opaque>() || node.Is<Branch>() ||
      node.types.size() > 1)
    return Append(std::move(node));
  if (const std::optional<Value> same = Shortcut(node)) return {*same};
  std::optional<KnownTensor> known = Evaluate(node);
  if (known) {
    if (std::optional<Tensor> tensor = known->ToTensor()) {
      node.op = Constant{*std::move(tensor)};
      node.operands.clear();
    } else if (known->shape.empty() && known->dtype == DType::kI64) {
      node.op = Size{known->elements[0].integer};
      node.operands.clear();
    }
  }
  const auto [entry, added] = existing_.try_emplace(Identity(node));
  if (added) {
    entry->second = Append(std::move(node))[0];
    if (known) known_.emplace(entry->second.node, *std::move(known));
  }
  return {entry->second};
}

absl::StatusOr<Graph> Simplify(const Graph& graph) {
  FoldingBuilder builder(graph.symbols);
  return Rewrite(graph, builder);
}

}  // namespace graft
