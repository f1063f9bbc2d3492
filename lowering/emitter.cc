#include "graft/lowering/emitter.h"

namespace graft {

View Place(const Placement& placement, const Type& type) {
  return {
      placement.buffer, type.dtype, placement.offset, type.shape,
      placement.strides.empty() ? DenseStrides(type.shape) : placement.strides};
}

View Emitter::NewScratch(const Type& type) {
  Shape room = type.shape;
  for (Dim& extent : room) {
    if (UsesAny(extent, options_.live))
      extent = std::max<int64_t>(extent.Bounds(graph_.symbols).max, 0);
  }
  const int64_t bytes =
      (ElementCount(room) * SizeOf(type.dtype)).Bounds(graph_.symbols).max;
  program_.buffers.push_back({.bytes = std::max<int64_t>(bytes, 0)});
  return {static_cast<int>(program_.buffers.size() - 1), type.dtype, 0,
          type.shape, DenseStrides(room)};
}

View Emitter::NewDense(const Type& type) {
  View view = NewScratch(type);
  view.strides = DenseStrides(type.shape);
  return view;
}

const View* Emitter::Destination(int result) const {
  const auto found = destinations_.find({CurrentId(), result});
  return found == destinations_.end() ? nullptr : &found->second;
}

View Emitter::NewResult(int result) {
  const View* wanted = Destination(result);
  return wanted != nullptr && !input_views_.contains(wanted->buffer)
             ? *wanted
             : NewScratch(node_->types[result]);
}

View Emitter::NewResultForReader() {
  const std::vector<int>& users = users_[CurrentId()];
  if (users.size() != 1 || users[0] == kReturned || node_->types.size() != 1)
    return NewResult();
  const Node& reader = graph_.body.nodes[users[0]];
  const auto* op = reader.As<Transpose>();
  if (op == nullptr || op->order.back() != std::ssize(op->order) - 1)
    return NewResult();
  std::vector<int64_t> back(op->order.size());
  for (int axis = 0; axis < std::ssize(back); ++axis)
    back[op->order[axis]] = axis;
  return NewScratch(reader.types[0]).Transposed(back);
}

View Emitter::Emit(InstructionOp op, std::vector<View> inputs,
                   const View& output, std::vector<View> more_outputs) {
  if (ElementCount(output.shape) == 0) return output;
  program_.instructions.push_back({std::move(op), node_->ToString(),
                                   std::move(inputs), output, false,
                                   std::move(more_outputs)});
  for (const View& view : program_.instructions.back().Views())
    checks_.NoteSymbols(view.offset);
  return output;
}

View Emitter::Copy(const View& from, const View& to) {
  return from == to ? to : Emit(Reshape{}, {from}, to);
}

bool Emitter::IsWholeInput(const View& view) const {
  const auto found = input_views_.find(view.buffer);
  return found == input_views_.end() || found->second == view;
}

View Emitter::BeginConcat(const View& first, int64_t axis, int result) {
  const Slice start{axis, 0, first.shape[axis]};
  const View* wanted = Destination(result);
  View whole =
      wanted != nullptr && wanted->Sliced(start) == first && IsWholeInput(first)
          ? *wanted
          : NewResult(result);
  Copy(first, whole.Sliced(start));
  return whole;
}

const Node* Emitter::SoleSource(Value value) const {
  for (; users_[value.node].size() == 1;
       value = graph_.body.node(value).operands[0]) {
    const Node& node = graph_.body.node(value);
    if (!node.Is<Reshape>() && !node.Is<Transpose>()) return &node;
  }
  return nullptr;
}

bool Emitter::IsSoleReadOfResult(Value value) const {
  const Node* source = SoleSource(value);
  return source != nullptr && !source->IsLayout() &&
         program_.buffers[ViewOf(value).buffer].kind ==
             BufferPlan::Kind::kScratch;
}

bool Emitter::IsWantedAt(Value value, View view) const {
  while (!destinations_.contains(value)) {
    const auto reader = std::ranges::find_if(users_[value.node], [&](int id) {
      return id != kReturned && graph_.body.nodes[id].operands[0] == value;
    });
    if (reader == users_[value.node].end()) return false;
    const Node& node = graph_.body.nodes[*reader];
    if (!node.Is<Reshape>() && !node.Is<Transpose>()) return false;
    const std::optional<View> next = view.After(node);
    if (!next) return false;
    view = *next;
    value = {*reader};
  }
  return destinations_.at(value) == view;
}

View Emitter::ToUpdate(Value operand, int result) {
  const View& view = ViewOf(operand);
  const Node* source = SoleSource(operand);
  return source != nullptr && source->Is<Parameter>() &&
                 IsWantedAt({CurrentId(), result}, view)
             ? view
             : Copy(view, NewResult(result));
}

}  // namespace graft
