// ONNX ops that cut a tensor into several, and those on sequences.
#include <numeric>

#include "graft/frontends/onnx/node_context.h"

namespace graft::onnx {
namespace {

constexpr int64_t kMaxParts = 1 << 16;

absl::StatusOr<Sequence> Cut(NodeContext& c, int64_t axis,
                             const Shape& lengths) {
  const Value x = c.input(0);
  if (!c.solver().AssumeEqual(
          std::accumulate(lengths.begin(), lengths.end(), Dim()),
          c.extent(x, axis))) {
    return InvalidArgument("cannot split axis {} of {} into {}", axis,
                           ToString(c.shape(x)), ToString(lengths));
  }
  Sequence parts;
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
    GRAFT_ASSIGN_OR_RETURN(lengths, c.Sizes(1));
  } else if (const Extents given = c.IntList("split"); !given.empty()) {
    lengths.assign(given.begin(), given.end());
  }
  if (std::ssize(lengths) != count) {
    return InvalidArgument("cannot split into {} for {} outputs",
                           ToString(lengths), count);
  }
  GRAFT_ASSIGN_OR_RETURN(const Sequence parts, Cut(c, axis, lengths));
  c.further_outputs().assign(parts.begin() + 1, parts.end());
  return parts[0];
}

absl::StatusOr<Shape> SequenceLengths(NodeContext& c, const Dim& whole) {
  if (c.rank(c.input(1)) > 0) return c.Sizes(1);
  GRAFT_ASSIGN_OR_RETURN(const Dim each, c.has(1) ? c.OneSize(1) : Dim(1));
  const Dim count =
      DivideExactly(whole, each).value_or(FloorDiv(whole + each - 1, each));
  if (!count.is_constant() || !Range{0, kMaxParts}.Contains(count.offset())) {
    return Unimplemented(
        "{} entries in parts of {} do not give a constant number of parts up "
        "to {}",
        whole.ToString(), each.ToString(), kMaxParts);
  }
  return EvenLengths(whole, each, count.offset());
}

Result SplitToSequence(NodeContext& c) {
  GRAFT_ASSIGN_OR_RETURN(const int64_t axis,
                         ToAxis(c.Int("axis", 0), c.rank(c.input(0))));
  GRAFT_ASSIGN_OR_RETURN(const Shape lengths,
                         SequenceLengths(c, c.extent(c.input(0), axis)));
  GRAFT_ASSIGN_OR_RETURN(Sequence parts, Cut(c, axis, lengths));
  if (!c.has(1) && c.Int("keepdims", 1) == 0) {
    for (Value& part : parts) part = c.Entry(part, axis, 0);
  }
  c.sequence() = std::move(parts);
  return Value{};
}

Result SequenceConstruct(NodeContext& c) {
  c.sequence() = c.inputs();
  return Value{};
}

// The position that an input gives, or else the last of `count`.
absl::StatusOr<int64_t> Position(NodeContext& c, size_t input,
                                 const Sequence& items, int64_t count) {
  GRAFT_ASSIGN_OR_RETURN(const Dim given,
                         c.has(input) ? c.OneSize(input) : Dim(count - 1));
  const int64_t position =
      given.offset() + (given.offset() < 0 ? std::ssize(items) : 0);
  if (!given.is_constant() || position < 0 || position >= count) {
    return InvalidArgument("position {} is not one in a sequence of {}",
                           given.ToString(), items.size());
  }
  return position;
}

Result SequenceAt(NodeContext& c, Sequence& items) {
  GRAFT_ASSIGN_OR_RETURN(const int64_t at,
                         Position(c, 1, items, std::ssize(items)));
  return items[at];
}

Result SequenceInsert(NodeContext& c, Sequence& items) {
  GRAFT_ASSIGN_OR_RETURN(const int64_t at,
                         Position(c, 2, items, std::ssize(items) + 1));
  items.insert(items.begin() + at, c.input(1));
  return Value{};
}

Result SequenceErase(NodeContext& c, Sequence& items) {
  GRAFT_ASSIGN_OR_RETURN(const int64_t at,
                         Position(c, 1, items, std::ssize(items)));
  items.erase(items.begin() + at);
  return Value{};
}

Result SequenceLength(NodeContext& c, Sequence& items) {
  return c.builder().Add(Size{std::ssize(items)});
}

Result ConcatFromSequence(NodeContext& c, Sequence& items) {
  if (items.empty()) return InvalidArgument("the sequence is empty");
  const bool stacked = c.Flag("new_axis");
  GRAFT_ASSIGN_OR_RETURN(
      const int64_t axis,
      ToAxis(c.Int("axis", 0), c.rank(items[0]) + (stacked ? 1 : 0)));
  for (Value& item : items) item = stacked ? c.WithAxis(item, axis) : item;
  return c.Join(items, axis);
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
      {"Identity", {1, [](NodeContext& c) { return c.input(0); }, true}},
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
