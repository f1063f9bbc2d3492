// ONNX ops that cut a tensor into several, and those on sequences.
#include <numeric>

#include "graft/frontends/onnx/node_context.h"
#include "graft/frontends/onnx/packed_items.h"

namespace graft::onnx {
namespace {

constexpr int64_t kMaxParts = 1 << 16;

absl::StatusOr<std::vector<Value>> Cut(NodeContext& c, int64_t axis,
                                       const Shape& lengths) {
  const Value x = c.input(0);
  if (!c.solver().AssumeEqual(
          std::accumulate(lengths.begin(), lengths.end(), Dim()),
          c.extent(x, axis))) {
    return InvalidArgument("cannot split axis {} of {} into {}", axis,
                           ToString(c.shape(x)), ToString(lengths));
  }
  std::vector<Value> parts;
  Dim start;
  for (const Dim& length : lengths) {
    parts.push_back(c.Part(x, axis, start, length));
    start = start + length;
  }
  return parts;
}

// The last takes what is left.
Shape EvenLengths(const Dim& whole, const Dim& each, int64_t count) {
  Shape lengths(count, each);
  if (count > 0) lengths.back() = whole - each * (count - 1);
  return lengths;
}

Result Split(NodeContext& c) {
  GRAFT_ASSIGN_OR_RETURN(const int64_t axis,
                         ToAxis(c.Int("axis", 0), c.rank(c.input(0))));
  const Dim whole = c.extent(c.input(0), axis);
  const int count = c.output_count();
  Shape lengths = EvenLengths(whole, FloorDiv(whole + count - 1, count), count);
  if (c.has(1)) {
    GRAFT_ASSIGN_OR_RETURN(lengths, c.Sizes(1, Signs::kNotNegative));
  } else if (const Extents given = c.IntList("split"); !given.empty()) {
    lengths.assign(given.begin(), given.end());
  }
  if (std::ssize(lengths) != count) {
    return InvalidArgument("cannot split into {} for {} outputs",
                           ToString(lengths), count);
  }
  GRAFT_ASSIGN_OR_RETURN(const std::vector<Value> parts, Cut(c, axis, lengths));
  c.further_outputs().assign(parts.begin() + 1, parts.end());
  return parts[0];
}

// Into parts whose number is not constant.
PackedItems SplitPacked(NodeContext& c, int64_t axis, const Dim& each,
                        const Dim& count) {
  Builder& b = c.builder();
  const Value x = c.input(0);
  if (each == 1) {
    const Value stack = c.MoveAxis(x, axis, 0);
    const bool kept = c.has(1) || c.Int("keepdims", 1) != 0;
    return PackedItems{kept ? c.WithAxis(stack, axis + 1) : stack};
  }
  const Value size = b.Add(Size{each});
  const Value left =
      b.Apply(Fn::kSub, {b.Add(Size{c.extent(x, axis)}),
                         b.Apply(Fn::kMul, {b.Add(Iota{count}), size})});
  return PackedItems{x, b.Apply(Fn::kMin, {left, size}), axis};
}

Result SplitToSequence(NodeContext& c) {
  Builder& b = c.builder();
  GRAFT_ASSIGN_OR_RETURN(const int64_t axis,
                         ToAxis(c.Int("axis", 0), c.rank(c.input(0))));
  const Dim whole = c.extent(c.input(0), axis);
  Sequence& parts = c.sequence().emplace();
  Shape lengths;
  Value split = c.input(1);
  if (c.rank(split) == 1 && b.region().node(split).Is<Broadcast>() &&
      c.AsSize(b.region().node(split).operands[0]) == Dim(1) &&
      c.solver().AssumeEqual(c.extent(split, 0), whole))
    split = b.Scalar(DType::kI64, 1);
  if (c.rank(split) == 0) {
    GRAFT_ASSIGN_OR_RETURN(const Dim each,
                           split.valid() ? c.Measure(split) : Dim(1));
    const Dim count =
        DivideExactly(whole, each).value_or(FloorDiv(whole + each - 1, each));
    if (!count.is_constant() || !Range{0, kMaxParts}.Contains(count.offset())) {
      parts.packed = SplitPacked(c, axis, each, count);
      return Value{};
    }
    lengths = EvenLengths(whole, each, count.offset());
  } else if (const Dim count = c.extent(c.input(1), 0);
             count.is_constant() && count.offset() <= kMaxKnownElements) {
    GRAFT_ASSIGN_OR_RETURN(lengths, c.Sizes(1, Signs::kNotNegative));
  } else {
    const Value given = b.CastTo(c.input(1), DType::kI64);
    b.Add(Measure{whole},
          {b.ReshapeTo(b.Add(Reduce{Reduction::kSum, 0}, {given}), {})});
    parts.packed = {c.input(0), given, axis};
    return Value{};
  }
  GRAFT_ASSIGN_OR_RETURN(parts.items, Cut(c, axis, lengths));
  if (!c.has(1) && c.Int("keepdims", 1) == 0) {
    for (Value& part : parts.items) part = c.Entry(part, axis, 0);
  }
  return Value{};
}

Result SequenceConstruct(NodeContext& c) {
  c.sequence() = {c.inputs()};
  return Value{};
}

bool IsListed(const Sequence& sequence) {
  return !sequence.packed && !sequence.continues;
}

// The position that an input gives, or else the last of `count`.
absl::StatusOr<int64_t> Position(NodeContext& c, size_t input,
                                 const Sequence& sequence, int64_t count) {
  const std::optional<Dim> given =
      c.has(input) ? c.AsSize(c.input(input)) : Dim(count - 1);
  if (!IsListed(sequence) || !given || !given->is_constant())
    return Unimplemented(
        "the position and the sequence's length must be constant");
  const int64_t position =
      given->offset() + (given->offset() < 0 ? std::ssize(sequence.items) : 0);
  if (position < 0 || position >= count) {
    return InvalidArgument("position {} is not one in a sequence of {}",
                           given->ToString(), sequence.items.size());
  }
  return position;
}

Result SequenceAt(NodeContext& c, Sequence& sequence) {
  const absl::StatusOr<int64_t> at =
      Position(c, 1, sequence, std::ssize(sequence.items));
  if (at.ok()) return sequence.items[*at];
  if (!absl::IsUnimplemented(at.status())) return at.status();
  GRAFT_ASSIGN_OR_RETURN(const PackedItems packed, Pack(c, sequence));
  return ItemAt(c, packed, c.builder().ReshapeTo(c.input(1), {}));
}

Result SequenceInsert(NodeContext& c, Sequence& sequence) {
  std::vector<Value>& items = sequence.items;
  GRAFT_ASSIGN_OR_RETURN(const int64_t at,
                         c.has(2)
                             ? Position(c, 2, sequence, std::ssize(items) + 1)
                             : std::ssize(items));
  items.insert(items.begin() + at, c.input(1));
  return Value{};
}

Result SequenceErase(NodeContext& c, Sequence& sequence) {
  GRAFT_ASSIGN_OR_RETURN(const int64_t at,
                         Position(c, 1, sequence, std::ssize(sequence.items)));
  sequence.items.erase(sequence.items.begin() + at);
  return Value{};
}

Result SequenceLength(NodeContext& c, Sequence& sequence) {
  if (IsListed(sequence))
    return c.builder().Add(Size{std::ssize(sequence.items)});
  GRAFT_ASSIGN_OR_RETURN(const PackedItems packed, Pack(c, sequence));
  return c.builder().Add(Size{ItemCount(c, packed)});
}

Result ConcatFromSequence(NodeContext& c, Sequence& sequence) {
  const bool stacked = c.Flag("new_axis");
  if (!IsListed(sequence)) {
    GRAFT_ASSIGN_OR_RETURN(const PackedItems packed, Pack(c, sequence));
    return JoinItems(c, packed, c.Int("axis", 0), stacked);
  }
  std::vector<Value>& items = sequence.items;
  if (items.empty()) return InvalidArgument("the sequence is empty");
  GRAFT_ASSIGN_OR_RETURN(
      const int64_t axis,
      ToAxis(c.Int("axis", 0), c.rank(items[0]) + (stacked ? 1 : 0)));
  for (Value& item : items) item = stacked ? c.WithAxis(item, axis) : item;
  return c.Join(items, axis);
}

// An optional is what it holds, or else an omitted input.
Result Same(NodeContext& c) { return c.input(0); }

Result OptionalHasElement(NodeContext& c) {
  return c.builder().Scalar(DType::kBool, c.has(0) || c.sequence() ? 1 : 0);
}

Lowering OnSequence(Result (*body)(NodeContext&, Sequence&), int inputs = 1) {
  return {inputs,
          [body](NodeContext& c) -> Result {
            std::optional<Sequence>& items = c.sequence();
            if (!items) return InvalidArgument("input 0 is not a sequence");
            return body(c, *items);
          },
          true};
}

}  // namespace

Lowerings SequenceLowerings() {
  return {
      {"ConcatFromSequence", OnSequence(ConcatFromSequence)},
      {"Identity", {0, Same, true}},
      {"Optional", {0, Same, true}},
      {"OptionalGetElement", {1, Same, true}},
      {"OptionalHasElement", {0, OptionalHasElement, true}},
      {"SequenceAt", OnSequence(SequenceAt, 2)},
      {"SequenceConstruct", {1, SequenceConstruct}},
      {"SequenceEmpty", {0, SequenceConstruct}},
      {"SequenceErase", OnSequence(SequenceErase)},
      {"SequenceInsert", OnSequence(SequenceInsert, 2)},
      {"SequenceLength", OnSequence(SequenceLength)},
      {"Split", {1, Split}},
      {"SplitToSequence", {1, SplitToSequence}},
  };
}

}  // namespace graft::onnx
