#include "graft/passes/decoder/cache_writes.h"

#include <algorithm>
#include <ranges>

#include "graft/ir/folding_builder.h"
#include "graft/ir/support/status.h"
#include "graft/passes/decoder/affine.h"
#include "graft/passes/decoder/binding.h"

namespace graft {
namespace {

Dim PastLength() { return Dim::Symbol(kPastSymbol); }

View DenseView(const Shape& shape) {
  return {.shape = shape, .strides = DenseStrides(shape)};
}

bool SameElements(const View& a, const View& b) {
  for (int axis = 0; axis < a.rank(); ++axis) {
    if (a.shape[axis] != 1 && a.strides[axis] != b.strides[axis]) return false;
  }
  return a.offset == b.offset;
}

// Where a scatter puts each update, in row-major order, if its data is `data`.
std::optional<View> Targets(const Region& region, AffineValues& affine,
                            const Node& scatter, const View& data) {
  const int64_t axis = scatter.As<Scatter>()->axis;
  const Shape& shape = region.type(scatter.operands[1]).shape;
  std::optional<View> at = affine.Shaped(scatter.operands[1]);
  // Rows of a flattened tensor are numbered by several coordinates.
  const Node& spread = region.node(scatter.operands[1]);
  const bool by_row = !at && axis == 0;
  if (by_row) {
    const Value rows =
        spread.Is<Broadcast>() ? spread.operands[0] : scatter.operands[1];
    const Shape& own = region.type(rows).shape;
    if (own.size() == shape.size() && ElementCount(own) == shape[0] &&
        own[0] == shape[0])
      at = affine.Flat(rows);
  }
  if (!at) return std::nullopt;
  at->offset = data.offset + at->offset * data.strides[axis];
  for (Dim& stride : at->strides) stride = stride * data.strides[axis];
  for (int64_t other = 0; other < data.rank(); ++other) {
    if (other == axis) continue;
    if (by_row) {
      at->shape.push_back(shape[other]);
      at->strides.push_back(data.strides[other]);
    } else {
      at->strides[other] = at->strides[other] + data.strides[other];
    }
  }
  return at;
}

class WriteSimplifier {
 public:
  WriteSimplifier(const Graph& graph, Dim added)
      : graph_(graph), added_(std::move(added)) {}

  absl::StatusOr<Graph> Run() {
    return Rewrite(
        graph_, b_,
        [&](int, const Node& node) -> std::optional<std::vector<Value>> {
          const auto* scatter = node.As<Scatter>();
          std::optional<Value> simpler;
          if (scatter != nullptr && scatter->kind == ScatterKind::kReplace)
            simpler = OfScatter(node);
          if (node.Is<Concat>()) simpler = OfConcat(node);
          if (node.Is<Gather>() && node.operands.size() == 2)
            simpler = NodeOf(node.operands[0]).Is<Slice>() ? OfCutTable(node)
                                                           : OfTriangle(node);
          if (node.Is(Fn::kGe)) simpler = OfAtLeast(node);
          if (node.Is<Cast>()) simpler = OfCast(node);
          return simpler ? std::optional(std::vector{*simpler}) : std::nullopt;
        });
  }

 private:
  const Node& NodeOf(Value value) const { return b_.region().node(value); }

  bool IsCache(Value value) const {
    const Node& node = NodeOf(value);
    return node.Is<Parameter>() && node.name.starts_with(kPastPrefix) &&
           !ElementCount(node.types[0].shape).Uses(kPastSymbol);
  }

  // A cache in half precision may be widened to be written, and narrowed again.
  Value Unwidened(Value value) const {
    const Node& node = NodeOf(value);
    return node.Is<Cast>() && node.types[0].dtype == DType::kF32 &&
                   IsHalf(b_.type(node.operands[0]).dtype)
               ? node.operands[0]
               : value;
  }

  std::optional<Value> OfCast(const Node& cast) const {
    const Value narrow = Unwidened(cast.operands[0]);
    return b_.type(narrow) == cast.types[0] ? std::optional(narrow)
                                            : std::nullopt;
  }

  // A mask that hides nothing may be written as `position >= 0`.
  std::optional<Value> OfAtLeast(const Node& test) {
    const std::optional<View> x = affine_.Flat(test.operands[0]);
    const std::optional<View> least = affine_.Flat(test.operands[1]);
    const auto counts_up = [&](const Dim& step) {
      return ProveLessEqual(0, step, graph_.symbols);
    };
    if (!x || !least || ElementCount(least->shape) != 1 ||
        !counts_up(x->offset - least->offset) ||
        !std::ranges::all_of(x->strides, counts_up))
      return std::nullopt;
    return b_.Add(Broadcast{test.types[0].shape}, {b_.Scalar(DType::kBool, 1)});
  }

  bool AreNewColumns(Value indices) {
    std::optional<View> rows = affine_.Flat(indices);
    if (rows) rows = rows->Reshaped({added_});
    return rows &&
           SameElements(*rows, {.offset = PastLength(), .strides = {1}});
  }

  bool AreGivenPositions(Value indices) const {
    while (NodeOf(indices).IsLayout()) indices = NodeOf(indices).operands[0];
    return NodeOf(indices).Is<Parameter>() &&
           IsPositionInput(NodeOf(indices).name);
  }

  // `table[:length][positions]`. No position reaches the length, so the cut,
  // which reads the number of later tokens, changes nothing.
  std::optional<Value> OfCutTable(const Node& gather) {
    const Slice cut = *NodeOf(gather.operands[0]).As<Slice>();
    const Value table = NodeOf(gather.operands[0]).operands[0];
    const Value indices = gather.operands[1];
    const Dim reached =
        Min(PastLength() + added_, b_.type(table).shape[cut.axis]);
    if (cut.axis != gather.As<Gather>()->axis || cut.start != 0 ||
        cut.step != 1 || !ProveLessEqual(reached, cut.length, graph_.symbols) ||
        !(AreGivenPositions(indices) || AreNewColumns(indices)))
      return std::nullopt;
    return b_.Add(gather.op, {table, indices}, gather.name);
  }

  // The rows of a triangle that a call's columns pick are a slice of it, of
  // which a mask can be proved.
  std::optional<Value> OfTriangle(const Node& gather) {
    const Value table = gather.operands[0];
    const int64_t axis = gather.As<Gather>()->axis;
    if (!NodeOf(table).Is<Constant>() || b_.type(table).dtype != DType::kBool ||
        !AreNewColumns(gather.operands[1]))
      return std::nullopt;
    b_.set_default_name(gather.name);
    return b_.ReshapeTo(b_.Add(Slice{axis, PastLength(), added_}, {table}),
                        gather.types[0].shape);
  }

  Value Write(Value cache, int64_t axis, Value updates) {
    const Type type = b_.type(cache);
    Shape shape = type.shape;
    Shape thin(shape.size(), 1);
    thin[axis] = shape[axis] = added_;
    const Value columns = b_.Apply(
        Fn::kAdd,
        {b_.Add(Size{PastLength()}), b_.ReshapeTo(b_.Add(Iota{added_}), thin)});
    return b_.Add(Scatter{axis}, {cache, b_.Add(Broadcast{shape}, {columns}),
                                  b_.CastTo(updates, type.dtype)});
  }

  // The updates in the shape of `wanted`, if it is where they go.
  std::optional<Value> Arranged(Value updates, const View& targets,
                                const View& wanted) {
    View digits{.offset = targets.offset};
    std::vector<int64_t> order;
    for (int axis = 0; axis < targets.rank(); ++axis) {
      if (targets.shape[axis] == 1) continue;
      const auto finer = std::ranges::find_if(order, [&](int64_t other) {
        return DivideExactly(targets.strides[axis], digits.strides[other])
            .has_value();
      });
      order.insert(finer, digits.rank());
      digits.shape.push_back(targets.shape[axis]);
      digits.strides.push_back(targets.strides[axis]);
    }
    const std::optional<View> sorted =
        digits.Transposed(order).Reshaped(wanted.shape);
    if (digits.rank() > kMaxRank || !sorted || !SameElements(*sorted, wanted))
      return std::nullopt;
    if (!std::ranges::is_sorted(order))
      updates = b_.Permute(b_.ReshapeTo(updates, digits.shape), order);
    return b_.ReshapeTo(updates, wanted.shape);
  }

  std::optional<Value> Assigned(Value whole, const View& targets,
                                Value updates) {
    const View all = DenseView(b_.type(whole).shape);
    if (const std::optional<Value> same = Arranged(updates, targets, all))
      return same;
    for (int64_t axis = 0; IsCache(whole) && axis < all.rank(); ++axis) {
      if (const std::optional<Value> part = Arranged(
              updates, targets, all.Sliced({axis, PastLength(), added_})))
        return Write(whole, axis, *part);
    }
    return std::nullopt;
  }

  // Its data is some tensor, turned or flattened.
  std::optional<Value> OfScatter(const Node& scatter) {
    std::vector<Op> layouts;
    Value whole = Unwidened(scatter.operands[0]);
    while (layouts.size() < kMaxRank &&
           (NodeOf(whole).Is<Reshape>() || NodeOf(whole).Is<Transpose>())) {
      layouts.insert(layouts.begin(), NodeOf(whole).op);
      whole = Unwidened(NodeOf(whole).operands[0]);
    }
    std::optional<View> data = DenseView(b_.type(whole).shape);
    for (const Op& op : layouts) {
      const auto* turn = std::get_if<Transpose>(&op);
      data = turn != nullptr ? data->Transposed(turn->order)
                             : data->Reshaped(std::get<Reshape>(op).shape);
      if (!data) return std::nullopt;
    }
    const std::optional<View> targets =
        Targets(b_.region(), affine_, scatter, *data);
    b_.set_default_name(scatter.name);
    const std::optional<Value> assigned =
        targets ? Assigned(whole, *targets, scatter.operands[2]) : std::nullopt;
    if (!assigned) return std::nullopt;
    Value result = b_.CastTo(*assigned, scatter.types[0].dtype);
    for (const Op& op : layouts) result = b_.Add(op, {result});
    return result;
  }

  // What a value is these columns of.
  std::optional<Value> SourceOf(Value value, int64_t axis, const Dim& start,
                                const Dim& end) const {
    const Node& node = NodeOf(Unwidened(value));
    const auto* slice = node.As<Slice>();
    if (slice == nullptr || slice->axis != axis || slice->step != 1 ||
        slice->start != start || slice->length != end - start)
      return std::nullopt;
    return Unwidened(node.operands[0]);
  }

  // The old columns and the new ones; then, at once or later, the unused ones.
  std::optional<Value> OfConcat(const Node& concat) {
    const int64_t axis = concat.As<Concat>()->axis;
    const Dim total = PastLength() + added_;
    std::span parts = concat.operands;
    b_.set_default_name(concat.name);
    std::optional<Value> written = SourceOf(parts[0], axis, 0, total);
    if (written && writes_.contains(*written)) {
      parts = parts.subspan(1);
    } else {
      const std::optional<Value> cache =
          SourceOf(parts[0], axis, 0, PastLength());
      if (!cache || !IsCache(*cache) || parts.size() < 2 ||
          b_.type(parts[1]).shape[axis] != added_)
        return std::nullopt;
      written = Write(*cache, axis, parts[1]);
      writes_[*written] = *cache;
      parts = parts.subspan(2);
    }
    const Dim room = b_.type(*written).shape[axis];
    const Value result = b_.CastTo(*written, concat.types[0].dtype);
    if (parts.empty()) return b_.Add(Slice{axis, 0, total}, {result});
    if (parts.size() > 1 ||
        SourceOf(parts[0], axis, total, room) != writes_[*written])
      return std::nullopt;
    return result;
  }

  const Graph& graph_;
  const Dim added_;
  FoldingBuilder b_{graph_.symbols};
  AffineValues affine_{b_.region(), graph_.symbols};
  std::map<Value, Value> writes_;  // By concatenation, and their caches.
};

// Whether all that is read of `value` lies in its first `live` columns. The
// node `writer` does not count.
bool IsReadWithin(const Graph& graph,
                  const std::vector<std::vector<int>>& users, Value value,
                  int64_t axis, const Dim& live, int writer) {
  struct Reading {
    int node;
    int64_t axis;
  };
  for (std::vector<Reading> pending = {{value.node, axis}}; !pending.empty();) {
    const Reading at = pending.back();
    pending.pop_back();
    for (const int id : users[at.node]) {
      if (id == writer && at.node == value.node) continue;
      if (id == kReturned) return false;
      const Node& user = graph.body.nodes[id];
      const auto* slice = user.As<Slice>();
      if (const auto* turn = user.As<Transpose>()) {
        pending.push_back({id, std::ranges::find(turn->order, at.axis) -
                                   turn->order.begin()});
      } else if (user.Is<Cast>() || (slice && slice->axis != at.axis)) {
        pending.push_back({id, at.axis});
      } else if (slice == nullptr || slice->step != 1 ||
                 !ProveLessEqual(slice->start + slice->length, live,
                                 graph.symbols)) {
        return false;
      }
    }
  }
  return true;
}

}  // namespace

absl::StatusOr<Graph> SimplifyWrites(const Graph& graph, const Dim& added) {
  return WriteSimplifier(graph, added).Run();
}

std::optional<int64_t> WrittenAxis(const Graph& graph, const CachePair& cache,
                                   const Dim& added) {
  const Node& node = graph.body.node(cache.present);
  const auto* scatter = node.As<Scatter>();
  if (scatter == nullptr || scatter->kind != ScatterKind::kReplace ||
      node.operands[0] != cache.past)
    return std::nullopt;
  AffineValues affine(graph.body, graph.symbols);
  const View all = DenseView(node.types[0].shape);
  const View wanted = all.Sliced({scatter->axis, PastLength(), added});
  const std::optional<View> targets = Targets(graph.body, affine, node, all);
  return targets && targets->shape == wanted.shape &&
                 SameElements(*targets, wanted)
             ? std::optional(scatter->axis)
             : std::nullopt;
}

absl::StatusOr<std::optional<Graph>> WithGrowingCaches(
    const Graph& graph, std::span<const CachePair> caches, const Dim& added) {
  const std::vector<std::vector<int>> users = FindUsers(graph.body);
  Graph grown = graph;
  for (const CachePair& cache : caches) {
    const std::optional<int64_t> axis = WrittenAxis(graph, cache, added);
    if (!axis ||
        !IsReadWithin(graph, users, cache.past, *axis, PastLength(),
                      cache.present.node) ||
        !IsReadWithin(graph, users, cache.present, *axis, PastLength() + added,
                      kReturned))
      return std::nullopt;
    grown.body.nodes[cache.past.node].types[0].shape[*axis] = PastLength();
    Node& write = grown.body.nodes[cache.present.node];
    write.op = Concat{*axis};
    write.operands.erase(write.operands.begin() + 1);
  }
  // This infers the types again.
  return Simplify(grown);
}

}  // namespace graft
