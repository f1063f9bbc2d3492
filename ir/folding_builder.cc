#include "graft/ir/folding_builder.h"

#include "graft/ir/attribute_printer.h"
#include "graft/ir/support/status.h"

namespace graft {
namespace {

// Equal for nodes that are sure to compute the same value.
std::string Identity(const Node& node) {
  std::string key(OpName(node.op));
  key += PrintAttributes(node.op, [](const Tensor& tensor) {
    return tensor.size() > kMaxKnownElements
               ? fmt::format("{}", tensor.identity())
               : std::string(tensor.bytes());
  });
  for (const Value operand : node.operands)
    key += fmt::format(" {}#{}", operand.node, operand.index);
  return key;
}

}  // namespace

const KnownTensor* FoldingBuilder::Known(Value value) const {
  const auto found = known_.find(std::pair(value.node, value.index));
  return found == known_.end() ? nullptr : &found->second;
}

void FoldingBuilder::Assume(Value value, KnownTensor known) {
  known_[std::pair(value.node, value.index)] = std::move(known);
}

bool FoldingBuilder::Reevaluate(Value value) {
  if (Known(value) != nullptr) return true;
  std::optional<KnownTensor> known = Evaluate(region().node(value));
  if (known) Assume(value, *std::move(known));
  return Known(value) != nullptr;
}

// 0 or 1, if all elements are that.
std::optional<int64_t> FoldingBuilder::SameBit(Value value) const {
  while (Known(value) == nullptr) {
    const Node& node = region().node(value);
    if (!node.Is<Broadcast>() && !node.Is<Reshape>() && !node.Is<Cast>())
      return std::nullopt;
    value = node.operands[0];
  }
  const KnownTensor& known = *Known(value);
  if (IsFloat(known.dtype) || known.elements.size() != 1) return std::nullopt;
  const Dim& bit = known.elements[0].integer;
  return bit == 0 || bit == 1 ? std::optional(bit.offset()) : std::nullopt;
}

// The sum of a mask without padding is its length.
std::optional<Value> FoldingBuilder::CountOfOnes(const Node& node) {
  const Reduce& op = *node.As<Reduce>();
  const Type& result = node.types[0];
  if (op.kind != Reduction::kSum || ElementCount(result.shape) != 1 ||
      !IsInteger(result.dtype))
    return std::nullopt;
  const std::optional<int64_t> bit = SameBit(node.operands[0]);
  if (!bit) return std::nullopt;
  const Dim count = type(node.operands[0]).shape[op.axis] * *bit;
  return ReshapeTo(CastTo(Add(Size{count}, {}, node.name), result.dtype),
                   result.shape);
}

// The first index, if the indices count up along `axis` and are the same along
// the other axes.
std::optional<Dim> FoldingBuilder::StartOfRun(Value indices,
                                              int64_t axis) const {
  const Shape& shape = type(indices).shape;
  const auto single = [&](Value value) {
    const KnownTensor* known = Known(value);
    return known != nullptr && known->elements.size() == 1
               ? std::optional(known->elements[0].integer)
               : std::nullopt;
  };
  if (region().node(indices).Is<Broadcast>())
    indices = region().node(indices).operands[0];
  if (shape[axis] == 1) return single(indices);
  const Node& sum = region().node(indices);
  if (!sum.Is(Fn::kAdd)) return std::nullopt;
  Shape along(shape.size(), 1);
  along[axis] = shape[axis];
  const Node& steps = region().node(sum.operands[1]);
  const bool counts = steps.Is<Reshape>() && steps.types[0].shape == along &&
                      region().node(steps.operands[0]).Is<Iota>();
  return counts ? single(sum.operands[0]) : std::nullopt;
}

bool FoldingBuilder::WritesWhatIsThere(const Node& scatter) const {
  const Scatter& op = *scatter.As<Scatter>();
  const Node& data = region().node(scatter.operands[0]);
  if (op.kind != ScatterKind::kReplace || !data.Is<Concat>()) return false;
  const std::optional<Dim> start = StartOfRun(scatter.operands[1], op.axis);
  const Value updates = scatter.operands[2];
  return start && SliceOfConcat({op.axis, *start, type(updates).shape[op.axis]},
                                data) == updates;
}

void FoldingBuilder::DropFullKeyLength(Node& node) const {
  auto* op = std::get_if<Attention>(&node.op);
  const Value* length =
      op ? op->Find(AttentionInput::kKeyLength, node.operands) : nullptr;
  const KnownTensor* known = length ? Known(*length) : nullptr;
  if (known == nullptr) return;
  for (const KnownElement& element : known->elements) {
    if (element.integer != type(node.operands[1]).shape[2]) return;
  }
  node.operands.erase(node.operands.begin() + (length - node.operands.data()));
  std::erase(op->inputs, AttentionInput::kKeyLength);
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

// Whether it lies within an axis along which the broadcast only repeats.
bool FoldingBuilder::TakesCopies(const Slice& slice,
                                 const Node& broadcast) const {
  const Shape& own = type(broadcast.operands[0]).shape;
  const Shape& all = broadcast.types[0].shape;
  const int64_t axis = slice.axis - (std::ssize(all) - std::ssize(own));
  return (axis < 0 || own[axis] == 1) && slice.step == 1 &&
         ProveLessEqual(0, slice.start, ranges_) &&
         ProveLessEqual(slice.start + slice.length, all[slice.axis], ranges_);
}

std::optional<Value> FoldingBuilder::Shortcut(const Node& node) {
  if (node.Is<Scatter>() && WritesWhatIsThere(node)) return node.operands[0];
  if (node.Is<Concat>() && node.types[0] == type(node.operands[0]))
    return node.operands[0];
  if (node.operands.size() != 1) return std::nullopt;
  const Value input = node.operands[0];
  if (node.Is<Reduce>() && Known(input) == nullptr) return CountOfOnes(node);
  const Node& producer = region().node(input);
  const auto* slice = node.As<Slice>();
  if (node.types[0] == type(input) &&
      (node.Is<Cast>() || node.Is<Reshape>() || node.Is<Broadcast>() ||
       (slice != nullptr && slice->start == 0 && slice->step == 1))) {
    return input;
  }
  if (slice != nullptr && producer.Is<Concat>())
    return SliceOfConcat(*slice, producer);
  if (slice != nullptr && producer.Is<Broadcast>() &&
      TakesCopies(*slice, producer))
    return Add(Broadcast{node.types[0].shape}, producer.operands, node.name);
  // Every type holds 0 and 1.
  if (node.Is<Cast>() && producer.Is<Cast>() &&
      node.types[0].dtype == DType::kBool &&
      type(producer.operands[0]).dtype == DType::kBool)
    return producer.operands[0];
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
  if (node.Is<Parameter>() || node.Is<Opaque>() || !node.regions.empty() ||
      node.types.size() > 1)
    return Append(std::move(node));
  if (const std::optional<Value> same = Shortcut(node)) return {*same};
  DropFullKeyLength(node);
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
    if (known) Assume(entry->second, *std::move(known));
  }
  return {entry->second};
}

absl::StatusOr<Graph> Simplify(const Graph& graph) {
  FoldingBuilder builder(graph.symbols);
  return Rewrite(graph, builder);
}

}  // namespace graft
