#include "graft/passes/hoist_slice.h"

#include "graft/ir/builder.h"
#include "graft/ir/support/status.h"

namespace graft {
namespace {

// The slice in some value: `axis` is `groups` runs of the sliced axis, as when
// a reshape has merged the batch into it.
struct Part {
  int64_t axis = 0;
  Dim groups = 1;

  bool operator==(const Part&) const = default;
};

// What a node reads of each operand; nothing stands for all of it.
using Reads = std::vector<std::optional<Part>>;

class Hoister {
 public:
  Hoister(const Graph& graph, int root)
      : graph_(graph),
        body_(graph.body),
        root_(root),
        slice_(*body_.nodes[root].As<Slice>()),
        extent_(body_.type(body_.nodes[root].operands[0]).shape[slice_.axis]),
        parts_(body_.nodes.size()),
        reads_(body_.nodes.size()) {}

  absl::StatusOr<Graph> Run() {
    FindWeights();
    FindParts();
    return Rewrite(graph_, b_, [this](int id, const Node& node) {
      return reads_[id].empty() ? std::nullopt
                                : std::optional(Narrow(id, node));
    });
  }

 private:
  void FindWeights() {
    for (const Node& node : body_.nodes) {
      weights_.push_back(!node.Is<Parameter>() &&
                         std::ranges::all_of(node.operands, [&](Value operand) {
                           return static_cast<bool>(weights_[operand.node]);
                         }));
    }
  }

  // Users come first, so a node's part is settled by the time it is reached.
  void FindParts() {
    std::vector<bool> seen(body_.nodes.size());
    for (const Value result : body_.results) seen[result.node] = true;
    for (size_t id = body_.nodes.size(); id-- > 0;) {
      const Node& node = body_.nodes[id];
      if (std::cmp_equal(id, root_)) {
        reads_[id] = {Part{slice_.axis}};
      } else if (parts_[id]) {
        reads_[id] = ReadsFor(node, *parts_[id]);
        if (reads_[id].empty()) parts_[id].reset();
      }
      for (size_t i = 0; i < node.operands.size(); ++i) {
        const int operand = node.operands[i].node;
        const std::optional<Part> read =
            reads_[id].empty() ? std::nullopt : reads_[id][i];
        parts_[operand] =
            !seen[operand] || parts_[operand] == read ? read : std::nullopt;
        seen[operand] = true;
      }
    }
  }

  // Empty if the node cannot compute a part alone.
  Reads ReadsFor(const Node& node, const Part& part) const {
    const Shape& shape = node.types[0].shape;
    if (node.Is<Elementwise>() || node.Is<Cast>() || node.Is<AllReduce>()) {
      Reads reads;
      for (const Value operand : node.operands) {
        const Shape& own = body_.type(operand).shape;
        const int64_t axis = part.axis + std::ssize(own) - std::ssize(shape);
        reads.push_back(axis >= 0 && own[axis] == shape[part.axis]
                            ? std::optional(Part{axis, part.groups})
                            : std::nullopt);
      }
      return reads;
    }
    if (const auto* op = node.As<Transpose>())
      return {Part{op->order[part.axis], part.groups}};
    if (node.Is<Reshape>())
      return ThroughReshape(body_.type(node.operands[0]).shape, shape, part);
    if (node.Is<MatMul>()) {
      const int64_t from_end = std::ssize(shape) - part.axis;
      if (from_end == 1 || !weights_[node.operands[1].node] ||
          (from_end > 2 && body_.type(node.operands[1]).rank() >= from_end))
        return {};
      return {Part{body_.type(node.operands[0]).rank() - from_end, part.groups},
              std::nullopt};
    }
    const std::optional<int64_t> axis = OwnAxis(node);
    return axis && axis != part.axis ? Reads(node.operands.size(), part)
                                     : Reads();
  }

  // Of the ops that keep all other axes as they are.
  static std::optional<int64_t> OwnAxis(const Node& node) {
    if (const auto* op = node.As<Reduce>()) return op->axis;
    if (const auto* op = node.As<Softmax>()) return op->axis;
    if (const auto* op = node.As<Slice>()) return op->axis;
    if (const auto* op = node.As<Concat>()) return op->axis;
    if (const auto* op = node.As<AllGather>()) return op->axis;
    return std::nullopt;
  }

  // The sliced axis must end where an axis of the operand ends.
  Reads ThroughReshape(const Shape& from, const Shape& to,
                       const Part& part) const {
    const Dim through = ElementCount({to.begin(), to.begin() + part.axis + 1});
    Dim count = 1;
    for (int64_t axis = 0; axis < std::ssize(from); ++axis) {
      count = count * from[axis];
      const std::optional<Dim> groups = DivideExactly(from[axis], extent_);
      if (count == through && groups) return {Part{axis, *groups}};
    }
    return {};
  }

  Value Cut(Value value, const Part& part) {
    Slice slice = slice_;
    slice.axis = part.axis;
    if (part.groups == 1) return b_.Add(slice, {value});
    Shape shape = b_.type(value).shape;
    Shape split = shape;
    split[slice.axis++] = part.groups;
    split.insert(split.begin() + slice.axis, extent_);
    shape[part.axis] = part.groups * slice.length;
    return b_.ReshapeTo(b_.Add(slice, {b_.ReshapeTo(value, split)}), shape);
  }

  std::vector<Value> Narrow(int id, Node node) {
    for (size_t i = 0; i < node.operands.size() && b_.status().ok(); ++i) {
      if (reads_[id][i] && !parts_[body_.nodes[id].operands[i].node])
        node.operands[i] = Cut(node.operands[i], *reads_[id][i]);
    }
    if (id == root_) return node.operands;
    if (auto* reshape = std::get_if<Reshape>(&node.op))
      reshape->shape[parts_[id]->axis] = parts_[id]->groups * slice_.length;
    return b_.AddNode(std::move(node));
  }

  const Graph& graph_;
  const Region& body_;
  int root_;
  Slice slice_;
  Dim extent_;
  std::vector<bool> weights_;               // No input reaches them.
  std::vector<std::optional<Part>> parts_;  // Of the nodes that shrink.
  std::vector<Reads> reads_;                // Of those and the root.
  Builder b_;
};

}  // namespace

absl::StatusOr<Graph> HoistSlice(const Graph& graph, int result) {
  const Value root = graph.body.results[result];
  if (!graph.body.node(root).Is<Slice>()) return graph;
  return Hoister(graph, root.node).Run();
}

}  // namespace graft
