#include "graft/lowering/lowering.h"

#include <map>
#include <set>

#include "graft/backends/fusion/groups.h"
#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"
#include "graft/lowering/memory_plan.h"

namespace graft {
namespace {

View Place(const Placement& placement, const Type& type) {
  return {
      placement.buffer, type.dtype, placement.offset, type.shape,
      placement.strides.empty() ? DenseStrides(type.shape) : placement.strides};
}

Shape WithMatrix(Shape batch, const Dim& rows, const Dim& columns) {
  batch.insert(batch.end(), {rows, columns});
  return batch;
}

class Lowerer {
 public:
  Lowerer(const Graph& graph, const LoweringOptions& options)
      : graph_(graph), options_(options) {}

  absl::StatusOr<Program> Run() {
    const Region& body = graph_.body;
    program_.live = options_.live;
    for (const Placement& input : options_.inputs)
      input_buffers_.insert(input.buffer);
    for (const auto* placements : {&options_.inputs, &options_.outputs}) {
      for (const Placement& placement : *placements) {
        while (std::ssize(program_.buffers) <= placement.buffer)
          program_.buffers.push_back({BufferPlan::Kind::kExternal});
      }
    }
    for (size_t i = 0; i < body.results.size(); ++i) {
      destinations_.try_emplace(
          body.results[i],
          Place(options_.outputs[i], body.type(body.results[i])));
    }
    for (const Node& node : body.nodes) {
      if (node.Is<Opaque>() || node.Is<Branch>())
        return Unimplemented("{}: no backend runs this op", node.ToString());
      node_ = &node;
      CheckSizes();
      if (options_.fusions.contains(Fusion::kProjections) &&
          WeightsOf(body, node) >= 0 &&
          body.node(node.operands[1]).Is<Constant>())
        by_column_.insert(node.operands[1].node);
    }
    LowerNodes();
    DeliverOutputs();
    GRAFT_RETURN_IF_ERROR(PlanMemory(program_));
    return std::move(program_);
  }

 private:
  const View& ViewOf(Value value) const {
    return views_[value.node][value.index];
  }
  const View& Operand(size_t i) const { return ViewOf(node_->operands[i]); }
  const Shape& OperandShape() const {
    return graph_.body.type(node_->operands[0]).shape;
  }
  int CurrentId() const {
    return static_cast<int>(node_ - graph_.body.nodes.data());
  }
  const Type& ResultType() const { return node_->types[0]; }

  void NoteSymbols(const Dim& dim) {
    for (const std::string& name : dim.Symbols())
      program_.symbols[name] = Dim::Symbol(name).Bounds(graph_.symbols);
  }

  void Require(const Dim& non_negative, const std::string& otherwise) {
    NoteSymbols(non_negative);
    if (ProveLessEqual(0, non_negative, graph_.symbols) ||
        !required_.insert(non_negative.ToString()).second)
      return;
    program_.checks.push_back(
        {non_negative, node_->ToString() + ": " + otherwise});
  }

  void CheckSizes() {
    Op attributes = node_->op;
    ForEachDim(attributes, [&](Dim& dim) { NoteSymbols(dim); });
    for (const Dim& extent : ResultType().shape)
      Require(extent, "the extent " + extent.ToString() + " is negative");
    if (const auto* op = node_->As<Reshape>()) {
      const Dim surplus =
          ElementCount(OperandShape()) - ElementCount(op->shape);
      for (const int sign : {1, -1}) {
        Require(surplus * sign,
                fmt::format("cannot reshape {} to {}", ToString(OperandShape()),
                            ToString(op->shape)));
      }
    }
    if (const auto* op = node_->As<Slice>()) {
      const Dim last = op->start + (op->length - 1) * op->step;
      const Dim& extent = OperandShape()[op->axis];
      const std::string outside = fmt::format(
          "{} entries from {} on are outside an axis of {}",
          op->length.ToString(), op->start.ToString(), extent.ToString());
      for (const Dim& margin :
           {op->step > 0 ? op->start : last,
            extent - 1 - (op->step > 0 ? last : op->start)}) {
        Require(Max(margin, op->length * -1).Simplify(graph_.symbols), outside);
      }
    }
  }

  // Groups may have all that they need of these, so they wait for a reader.
  static bool IsOnDemand(const Node& node) {
    return node.IsLayout() || node.Is<Constant>() || node.Is<Size>() ||
           node.Is<Iota>();
  }

  void LowerNode(int id) {
    node_ = &graph_.body.nodes[id];
    views_[id] = std::visit(
        [&](const auto& op) { return std::vector<View>{LowerOp(op)}; },
        node_->op);
  }

  void Demand(std::span<const Value> values) {
    for (const Value value : values) {
      std::vector<int> chain;
      for (int id = value.node; views_[id].empty();) {
        chain.push_back(id);
        if (!graph_.body.nodes[id].IsLayout()) break;
        id = graph_.body.nodes[id].operands[0].node;
      }
      std::for_each(chain.rbegin(), chain.rend(),
                    [&](int id) { LowerNode(id); });
    }
  }

  void LowerNodes() {
    const Region& body = graph_.body;
    for (const Value parameter : body.parameters()) LowerNode(parameter.node);
    std::vector<Group> groups = FindGroups(body, options_.fusions);
    std::vector<bool> grouped(body.nodes.size());
    for (const Group& group : groups) {
      for (const int member : group.members) grouped[member] = true;
      if (group.fused.kind == Fused::Kind::kAppend) {
        for (const int i : {1, 2})
          appended_.insert(body.nodes[group.position].operands[i].node);
      }
    }
    auto group = groups.begin();
    for (int id = 0; id < std::ssize(body.nodes); ++id) {
      const Node& node = body.nodes[id];
      if (group != groups.end() && group->position == id) {
        LowerGroup(std::move(*group++));
      } else if (!grouped[id] && !IsOnDemand(node) && !node.Is<Parameter>()) {
        Demand(
            {node.operands.data(), node.operands.size() - appended_.count(id)});
        LowerNode(id);
      }
    }
    Demand(body.results);
  }

  // A projection reads rows that it does not stage in aligned pieces.
  void AlignRows(const Fused& fused, std::vector<View>& inputs) {
    const Value rows =
        fused.region.nodes[fused.bundles[0].products[0]].operands[0];
    const Type& type = fused.region.type(rows);
    if (IsStaged(type)) return;
    View& view = inputs[fused.PositionOf(rows)];
    if (view.VectorWidth() * SizeOf(type.dtype) != kPieceBytes)
      view = Copy(view, NewScratch(type));
  }

  void LowerGroup(Group group) {
    const Node& anchor = graph_.body.nodes[group.position];
    std::vector<View> inputs;
    std::vector<View> outputs;
    if (group.fused.kind == Fused::Kind::kAppend) {
      group.operands.insert(group.operands.end(), anchor.operands.begin() + 1,
                            anchor.operands.end());
      group.results = {{group.position}};
    }
    Demand(group.operands);
    inputs.reserve(group.operands.size());
    for (const Value operand : group.operands)
      inputs.push_back(ViewOf(operand));
    for (const Value result : group.results) {
      node_ = &graph_.body.node(result);
      views_[result.node] = {outputs.emplace_back(NewResult())};
    }
    node_ = &anchor;
    if (group.fused.kind == Fused::Kind::kProjection)
      AlignRows(group.fused, inputs);
    if (group.fused.kind == Fused::Kind::kAppend) {
      inputs.insert(
          inputs.end() - (std::ssize(anchor.operands) - 1),
          Place({outputs[0].buffer}, graph_.body.type(anchor.operands[0])));
      for (const int i : {1, 2})
        outputs.push_back(Operand(i).Sliced({2, Operand(i).shape[2] - 1, 1}));
    }
    if (!outputs.empty())
      Emit(std::move(group.fused), std::move(inputs), outputs[0],
           {outputs.begin() + 1, outputs.end()});
  }

  View NewScratch(const Type& type) {
    Shape room = type.shape;
    for (Dim& extent : room) {
      if (options_.live && extent.Uses(options_.live->name))
        extent = std::max<int64_t>(extent.Bounds(graph_.symbols).max, 0);
    }
    const int64_t bytes =
        (ElementCount(room) * SizeOf(type.dtype)).Bounds(graph_.symbols).max;
    program_.buffers.push_back({.bytes = std::max<int64_t>(bytes, 0)});
    return {static_cast<int>(program_.buffers.size() - 1), type.dtype, 0,
            type.shape, DenseStrides(room)};
  }

  // Where the current node's result is wanted, if it is an output.
  const View* Destination(int result = 0) const {
    const auto found = destinations_.find({CurrentId(), result});
    return found == destinations_.end() ? nullptr : &found->second;
  }

  View NewResult(int result = 0) {
    const View* wanted = Destination(result);
    return wanted != nullptr && !input_buffers_.contains(wanted->buffer)
               ? *wanted
               : NewScratch(node_->types[result]);
  }

  View Emit(StepOp op, std::vector<View> inputs, const View& output,
            std::vector<View> more_outputs = {}) {
    if (ElementCount(output.shape) == 0) return output;
    program_.steps.push_back({std::move(op), node_->ToString(),
                              std::move(inputs), output, false,
                              std::move(more_outputs)});
    for (const View& view : program_.steps.back().Views())
      NoteSymbols(view.offset);
    return output;
  }

  View Copy(const View& from, const View& to) {
    return from == to ? to : Emit(Reshape{}, {from}, to);
  }

  View LowerOp(const Parameter&) {
    return Place(options_.inputs[next_input_++], ResultType());
  }

  View LowerOp(const Constant& op) {
    const bool transposed = by_column_.contains(CurrentId());
    program_.buffers.push_back({.kind = BufferPlan::Kind::kConstant,
                                .constant = op.value,
                                .transposed = transposed});
    return Place({static_cast<int>(program_.buffers.size() - 1), 0,
                  transposed ? Shape{1, ResultType().shape[0]} : Shape{}},
                 ResultType());
  }

  View LowerOp(const Transpose& op) { return Operand(0).Transposed(op.order); }
  View LowerOp(const Broadcast& op) { return Operand(0).BroadcastTo(op.shape); }

  View LowerOp(const Reshape& op) {
    const std::optional<View> view = Operand(0).Reshaped(op.shape);
    const auto is_live = [&](const Dim& stride) {
      return options_.live && stride.Uses(options_.live->name);
    };
    if (view &&
        std::none_of(view->strides.begin(), view->strides.end(), is_live))
      return *view;
    return Copy(Operand(0), NewResult());
  }

  View LowerOp(const Slice& op) { return Operand(0).Sliced(op); }

  View LowerOp(const Concat& op) {
    const auto part = [&](const View& whole, const Dim& start, size_t i) {
      return whole.Sliced({op.axis, start, Operand(i).shape[op.axis]});
    };
    const View* wanted = Destination();
    View result = wanted != nullptr && part(*wanted, 0, 0) == Operand(0)
                      ? *wanted
                      : NewResult();
    Dim start;
    for (size_t i = 0;
         i < node_->operands.size() - appended_.count(CurrentId()); ++i) {
      Copy(Operand(i), part(result, start, i));
      start = start + Operand(i).shape[op.axis];
    }
    return result;
  }

  View LowerOp(const Gather& op) {
    const Shape& shape = ResultType().shape;
    const View& data = Operand(0);
    const int64_t end = op.axis + std::ssize(node_->operands) - 1;
    const int64_t trailing = data.rank() - end;
    View first{data.buffer, data.dtype, data.offset, shape,
               Shape(shape.size(), 0)};
    std::copy_n(data.strides.begin(), op.axis, first.strides.begin());
    std::copy_n(data.strides.rbegin(), trailing, first.strides.rbegin());
    const auto indexed = [&](const Shape& all) {
      return Shape(all.begin() + op.axis, all.begin() + end);
    };
    std::vector<View> inputs = {first,
                                {data.buffer, data.dtype, data.offset,
                                 indexed(data.shape), indexed(data.strides)}};
    for (size_t i = 1; i < node_->operands.size(); ++i) {
      View index = Operand(i);
      index.shape.insert(index.shape.end(), trailing, 1);
      index.strides.insert(index.strides.end(), trailing, 0);
      inputs.push_back(index.BroadcastTo(shape));
    }
    return Emit(op, std::move(inputs), NewResult());
  }

  View LowerOp(const MatMul& op) {
    View result = NewResult();
    const Shape batch(result.shape.begin(), result.shape.end() - 2);
    const Dim& m = result.shape.end()[-2];
    const Dim& n = result.shape.back();
    const Dim& k = Operand(0).shape.back();
    const View a = Operand(0).BroadcastTo(WithMatrix(batch, m, k));
    const View b = Operand(1).BroadcastTo(WithMatrix(batch, k, n));
    // One tall product if the right side is shared, else one batch axis.
    const Dim count = ElementCount(batch);
    const auto emit_as = [&](const View& right, const Dim& products,
                             const Dim& rows) {
      const std::array views = {a.Reshaped({products, rows, k}),
                                right.Reshaped({products, k, n}),
                                result.Reshaped({products, rows, n})};
      if (!views[0] || !views[1] || !views[2]) return false;
      Emit(op, {*views[0], *views[1]}, *views[2]);
      return true;
    };
    if (!emit_as(Operand(1), 1, count * m) && !emit_as(b, count, m))
      Emit(op, {a, b}, result);
    return result;
  }

  std::vector<View> Operands() const {
    std::vector<View> inputs;
    inputs.reserve(node_->operands.size());
    for (size_t i = 0; i < node_->operands.size(); ++i)
      inputs.push_back(Operand(i));
    return inputs;
  }

  View LowerOp(const Attention& op) {
    return Emit(op, Operands(), NewResult());
  }

  View LowerOp(const Sample& op) {
    Require(kMaxSymbolValue - Operand(0).shape[1],
            "the vocabulary is too large");
    return Emit(op, Operands(), NewResult());
  }

  // Where a step can turn `operand` into `result`: in the operand's own memory
  // if the result is wanted there and nothing else reads it, or else in a copy.
  View ToUpdate(Value operand, int result) {
    const View& view = ViewOf(operand);
    const bool in_place = Destination(result) != nullptr &&
                          *Destination(result) == view &&
                          graph_.body.node(operand).Is<Parameter>() &&
                          users_[operand.node].size() == 1;
    return in_place ? view : Copy(view, NewResult(result));
  }

  View LowerOp(const Scatter& op) {
    return Emit(op, {Operand(1), Operand(2)}, ToUpdate(node_->operands[0], 0));
  }

  View LowerOp(const TopK& op) {
    const Dim& extent = Operand(0).shape[op.axis];
    Require(extent - op.count,
            fmt::format("an axis of {} has fewer than {} elements",
                        extent.ToString(), op.count.ToString()));
    return LowerOp<TopK>(op);
  }

  std::vector<View> LowerOp(const VarlenAttention& op) {
    std::vector<View> inputs = Operands();
    std::vector<View> results = {NewResult()};
    for (int result = 1; result < std::ssize(node_->types); ++result) {
      const VarlenInput which =
          result == 1 ? VarlenInput::kPastKey : VarlenInput::kPastValue;
      results.push_back(ToUpdate(*op.Find(which, node_->operands), result));
      *op.Find(which, inputs) = results.back();
    }
    Emit(op, std::move(inputs), results[0]);
    return results;
  }

  std::vector<View> LowerOp(const LinearAttention& op) {
    std::vector<View> inputs = Operands();
    std::vector<View> results = {NewResult()};
    for (int result = 1; result < std::ssize(node_->types); ++result) {
      // A step with an empty output does not run.
      Require(Max(inputs[0].shape[2] - 1, inputs[1].shape[2] * -1),
              "keys cannot be added to the state without a query");
      results.push_back(ToUpdate(node_->operands[2 + result], result));
      inputs[2 + result] = results.back();
    }
    Emit(op, std::move(inputs), results[0]);
    return results;
  }

  // Refused before they get here.
  static View LowerOp(const Opaque&) { return {}; }
  static View LowerOp(const Branch&) { return {}; }

  // The ops along an axis, and those on each element.
  template <class T>
  View LowerOp(const T& op) {
    View result = NewResult();
    if constexpr (requires { op.axis; }) {
      Emit(op, {Operand(0).WithAxisLast(op.axis)},
           result.WithAxisLast(op.axis));
    } else {
      std::vector<View> inputs;
      inputs.reserve(node_->operands.size());
      for (size_t i = 0; i < node_->operands.size(); ++i)
        inputs.push_back(Operand(i).BroadcastTo(result.shape));
      Emit(op, std::move(inputs), result);
    }
    return result;
  }

  void DeliverOutputs() {
    const Region& body = graph_.body;
    std::vector<std::pair<View, View>> commits;
    for (size_t i = 0; i < body.results.size(); ++i) {
      node_ = &body.node(body.results[i]);
      const Type& type = body.type(body.results[i]);
      const View& value = ViewOf(body.results[i]);
      const View wanted = Place(options_.outputs[i], type);
      if (value == wanted || !input_buffers_.contains(wanted.buffer)) {
        Copy(value, wanted);
      } else {
        // Another commit may overwrite an input that this one reads.
        commits.emplace_back(input_buffers_.contains(value.buffer)
                                 ? Copy(value, NewScratch(type))
                                 : value,
                             wanted);
      }
    }
    const size_t first = program_.steps.size();
    for (const auto& [from, to] : commits) Copy(from, to);
    for (size_t i = first; i < program_.steps.size(); ++i)
      program_.steps[i].commits = true;
  }

  const Graph& graph_;
  const LoweringOptions& options_;
  Program program_;
  const Node* node_ = nullptr;
  // Empty until a node is lowered.
  std::vector<std::vector<View>> views_{graph_.body.nodes.size()};
  std::set<int> by_column_;  // Constants.
  std::set<int> appended_;   // Concats whose last part attention writes.
  std::vector<std::vector<int>> users_ = FindUsers(graph_.body);
  size_t next_input_ = 0;
  std::set<int> input_buffers_;
  std::map<Value, View> destinations_;
  std::set<std::string> required_;
};

}  // namespace

absl::StatusOr<Program> Lower(const Graph& graph,
                              const LoweringOptions& options) {
  if (options.inputs.size() != graph.body.parameters().size() ||
      options.outputs.size() != graph.body.results.size()) {
    return Internal("lowering needs one placement for each input and output");
  }
  return Lowerer(graph, options).Run();
}

}  // namespace graft
