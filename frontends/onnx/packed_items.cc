#include "graft/frontends/onnx/packed_items.h"

namespace graft::onnx {
namespace {

int64_t ItemRank(NodeContext& c, const PackedItems& packed) {
  return c.rank(packed.data) - (packed.lengths.valid() ? 0 : 1);
}

// The items one after the other on an axis of theirs.
PackedItems Unstacked(NodeContext& c, Value stack, int64_t axis) {
  Builder& b = c.builder();
  const Dim count = c.extent(stack, 0);
  const Dim each = c.extent(stack, axis + 1);
  Shape shape = c.shape(stack);
  shape.erase(shape.begin());
  shape[axis] = count * each;
  return {b.ReshapeTo(c.MoveAxis(stack, 0, axis), shape),
          b.Add(Broadcast{{count}}, {b.Add(Size{each})}), axis};
}

// The reshape checks that all items have the greatest length.
Result Stacked(NodeContext& c, const PackedItems& packed) {
  if (!packed.lengths.valid()) return packed.data;
  Builder& b = c.builder();
  GRAFT_ASSIGN_OR_RETURN(
      const Dim each,
      c.Measure(b.Add(Reduce{Reduction::kMax, 0}, {packed.lengths})));
  Shape shape = c.shape(packed.data);
  shape[packed.axis] = each;
  shape.insert(shape.begin() + packed.axis, ItemCount(c, packed));
  return c.MoveAxis(b.ReshapeTo(packed.data, shape), packed.axis, 0);
}

}  // namespace

absl::StatusOr<PackedItems> Chain(NodeContext& c, PackedItems front,
                                  PackedItems back) {
  GRAFT_RETURN_IF_ERROR(c.builder().status());
  const int64_t rank = ItemRank(c, front);
  if (rank != ItemRank(c, back))
    return Unimplemented("the items of a sequence differ in rank");
  std::optional<int64_t> uneven;
  for (const PackedItems* packed : {&front, &back}) {
    if (packed->lengths.valid()) uneven = packed->axis;
  }
  for (int64_t axis = 0; axis < rank && !uneven; ++axis) {
    if (c.extent(front.data, axis + 1) != c.extent(back.data, axis + 1))
      uneven = axis;
  }
  if (!uneven) return PackedItems{c.Join({front.data, back.data}, 0)};
  for (PackedItems* packed : {&front, &back}) {
    if (!packed->lengths.valid()) *packed = Unstacked(c, packed->data, *uneven);
  }
  if (front.axis != back.axis)
    return Unimplemented("the items of a sequence differ on two axes");
  return PackedItems{c.Join({front.data, back.data}, *uneven),
                     c.Join({front.lengths, back.lengths}, 0), *uneven};
}

absl::StatusOr<PackedItems> Pack(NodeContext& c, const Sequence& sequence,
                                 std::optional<int64_t> uneven) {
  if (sequence.continues)
    return Unimplemented("a loop reads a sequence that it lengthens");
  if (sequence.items.empty()) {
    if (sequence.packed) return *sequence.packed;
    return InvalidArgument("the sequence is empty");
  }
  const Shape first = c.shape(sequence.items[0]);
  for (const Value item : sequence.items) {
    if (c.rank(item) != std::ssize(first))
      return Unimplemented("the items of a sequence differ in rank");
    for (int64_t axis = 0; axis < std::ssize(first) && !uneven; ++axis) {
      if (c.extent(item, axis) != first[axis]) uneven = axis;
    }
  }
  std::vector<Value> items = sequence.items;
  Shape lengths;
  for (Value& item : items) {
    if (uneven) lengths.push_back(c.extent(item, *uneven));
    if (!uneven) item = c.WithAxis(item, 0);
  }
  const PackedItems listed{c.Join(items, uneven.value_or(0)),
                           uneven ? c.SizeVector(lengths) : Value{},
                           uneven.value_or(0)};
  GRAFT_RETURN_IF_ERROR(c.builder().status());
  return sequence.packed ? Chain(c, *sequence.packed, listed) : listed;
}

Dim ItemCount(NodeContext& c, const PackedItems& packed) {
  return c.extent(packed.lengths.valid() ? packed.lengths : packed.data, 0);
}

Result ItemAt(NodeContext& c, const PackedItems& packed, Value position) {
  Builder& b = c.builder();
  const auto entry = [&](Value x) {
    return b.Add(Gather{0, true}, {x, position});
  };
  if (!packed.lengths.valid()) return entry(packed.data);
  const Value starts =
      b.Apply(Fn::kSub, {b.Add(CumSum{0}, {packed.lengths}), packed.lengths});
  GRAFT_ASSIGN_OR_RETURN(const Dim start, c.Measure(entry(starts)));
  GRAFT_ASSIGN_OR_RETURN(const Dim length, c.Measure(entry(packed.lengths)));
  return c.Part(packed.data, packed.axis, start, length);
}

Result JoinItems(NodeContext& c, const PackedItems& packed, int64_t axis,
                 bool is_new) {
  GRAFT_ASSIGN_OR_RETURN(axis,
                         ToAxis(axis, ItemRank(c, packed) + (is_new ? 1 : 0)));
  if (!is_new && packed.lengths.valid() && packed.axis == axis)
    return packed.data;
  GRAFT_ASSIGN_OR_RETURN(const Value stack, Stacked(c, packed));
  GRAFT_RETURN_IF_ERROR(c.builder().status());
  return is_new ? c.MoveAxis(stack, 0, axis) : Unstacked(c, stack, axis).data;
}

}  // namespace graft::onnx
