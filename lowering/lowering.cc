#include "graft/lowering/lowering.h"

#include <numeric>
#include <set>

#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"
#include "graft/lowering/emitter.h"
#include "graft/lowering/lower_fused.h"
#include "graft/lowering/memory_plan.h"

namespace graft {
namespace {

Shape WithMatrix(Shape batch, const Dim& rows, const Dim& columns) {
  batch.insert(batch.end(), {rows, columns});
  return batch;
}

bool IsDense(const View& view) {
  const Shape dense = DenseStrides(view.shape);
  for (int axis = 0; axis < view.rank(); ++axis) {
    if (view.shape[axis] != 1 && view.strides[axis] != dense[axis])
      return false;
  }
  return true;
}

class Lowerer : Emitter {
 public:
  Lowerer(const Graph& graph, const LoweringOptions& options)
      : Emitter(graph, options) {}

  absl::StatusOr<Program> Run() {
    const Region& body = graph_.body;
    program_.live = options_.live;
    program_.traits = options_.traits;
    for (const auto* placements : {&options_.inputs, &options_.outputs}) {
      for (const Placement& placement : *placements) {
        for (const Dim& stride : placement.strides) checks_.NoteSymbols(stride);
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
      if (node.Is<Opaque>() || node.Is<Branch>() || node.IsControl() ||
          node.Is<Dequantize>())
        return Unimplemented("{}: no backend runs this op", node.ToString());
      checks_.CheckNode(body, node);
      GRAFT_RETURN_IF_ERROR(CheckLengths(node));
      if (options_.weights_by_column) NoteWeights(node);
    }
    LowerNodes();
    DeliverOutputs();
    for (const SizeCheck& check : options_.checks) checks_.Require(check);
    program_.symbols = checks_.symbols();
    program_.checks = checks_.checks();
    GRAFT_RETURN_IF_ERROR(PlanMemory(program_));
    return std::move(program_);
  }

 private:
  void Require(const Dim& non_negative, const std::string& otherwise) {
    checks_.Require(*node_, non_negative, otherwise);
  }

  // The gate leaves it to planning to refuse lengths whose scores no buffer
  // could hold either.
  absl::Status CheckLengths(const Node& node) const {
    if (!node.Is<Attention>() && !node.Is<LinearAttention>())
      return absl::OkStatus();
    for (const int i : {0, 1}) {
      const Dim& length = graph_.body.type(node.operands[i]).shape[2];
      if (length.Bounds(graph_.symbols).max > INT32_MAX) {
        return ResourceExhausted(
            "{}: a length of {} is too large to plan for; bound its sizes",
            node.ToString(), length.ToString());
      }
    }
    return absl::OkStatus();
  }

  void NoteWeights(const Node& node) {
    const auto note = [&](Value weights) {
      if (graph_.body.node(weights).Is<Constant>() &&
          IsStreamable(graph_.body.type(weights)))
        by_column_.insert(weights.node);
      if (graph_.body.node(weights).Is<Transpose>() && node.Is<Fused>() &&
          graph_.body.BehindLayout(weights).Is<Constant>())
        turned_.insert(weights.node);
    };
    if (node.Is<MatMul>()) note(node.operands[1]);
    if (!node.Is<Fused>()) return;
    const Region& region = node.regions[0];
    for (const Node& inner : region.nodes) {
      if (inner.Is<MatMul>() && region.node(inner.operands[1]).Is<Parameter>())
        note(OperandBehind(node, inner.operands[1]));
    }
    if (node.As<Fused>()->kind != Fused::Kind::kExpertProduct) return;
    const std::optional<WeightProduct> product =
        MatchWeightProduct(region, region.results[0].node);
    if (!product || product->along_last) return;
    const Value stack = OperandBehind(node, product->weights[0]);
    if (graph_.body.node(stack).Is<Constant>()) by_column_.insert(stack.node);
  }

  // These wait for a reader, so that what they take is not held for long.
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
    for (int id = 0; id < std::ssize(body.nodes); ++id) {
      const Node& node = body.nodes[id];
      if (IsOnDemand(node) || node.Is<Parameter>()) continue;
      Demand(node.operands);
      LowerNode(id);
    }
    Demand(body.results);
  }

  std::vector<View> LowerOp(const Fused&) { return LowerFused(*this); }

  View LowerOp(const Parameter&) {
    const Placement& placement = options_.inputs[next_input_++];
    return input_views_[placement.buffer] = Place(placement, ResultType());
  }

  View LowerOp(const Constant& op) {
    return Store(op.value, ResultType(), by_column_.contains(CurrentId()));
  }

  View Store(const Tensor& constant, const Type& type, bool transposed) {
    program_.buffers.push_back({.kind = BufferPlan::Kind::kConstant,
                                .constant = constant,
                                .transposed = transposed});
    Shape strides = DenseStrides(type.shape);
    if (transposed) {
      strides.end()[-2] = 1;
      strides.back() = type.shape.end()[-2];
    }
    return Place({static_cast<int>(program_.buffers.size() - 1), 0, strides},
                 type);
  }

  View LowerOp(const Transpose& op) {
    const Node& matrix = graph_.body.node(node_->operands[0]);
    // Weights that products take both ways round are stored both ways.
    const bool both = turned_.contains(CurrentId()) &&
                      by_column_.contains(node_->operands[0].node);
    return (both ? Store(matrix.As<Constant>()->value, matrix.types[0], false)
                 : Operand(0))
        .Transposed(op.order);
  }

  View LowerOp(const Broadcast& op) { return Operand(0).BroadcastTo(op.shape); }

  View Reshaped(const View& from) {
    const std::optional<View> view = from.Reshaped(ResultType().shape);
    const auto is_live = [&](const Dim& stride) {
      return UsesAny(stride, options_.live);
    };
    if (view &&
        std::none_of(view->strides.begin(), view->strides.end(), is_live))
      return *view;
    return Copy(from, NewResult());
  }

  View LowerOp(const Reshape&) { return Reshaped(Operand(0)); }

  View LowerOp(const Slice& op) { return Operand(0).Sliced(op); }

  View LowerOp(const Concat& op) {
    View result = BeginConcat(Operand(0), op.axis);
    Dim start = Operand(0).shape[op.axis];
    for (size_t i = 1; i < node_->operands.size(); ++i) {
      const Dim& length = Operand(i).shape[op.axis];
      Copy(Operand(i), result.Sliced({op.axis, start, length}));
      start = start + length;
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

  std::vector<View> LowerOp(const Attention& op) {
    std::vector<View> inputs = Operands();
    std::vector<View> results = {NewResultForReader()};
    if (op.log_sum_exp) {
      // An instruction with an empty output does not run.
      Require(inputs[2].shape[3] - 1, "the values have no channels");
      inputs.push_back(results.emplace_back(NewResult(1)));
    }
    Emit(op, std::move(inputs), results[0],
         {results.begin() + 1, results.end()});
    return results;
  }

  View LowerOp(const Sample& op) {
    Require(kMaxSymbolValue - Operand(0).shape[1],
            "the vocabulary is too large");
    return Emit(op, Operands(), NewResult());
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
    std::vector<View> results = {NewResultForReader()};
    for (int result = 1; result < std::ssize(node_->types); ++result) {
      // An instruction with an empty output does not run.
      Require(Max(inputs[0].shape[2] - 1, inputs[1].shape[2] * -1),
              "keys cannot be added to the state without a query");
      const size_t operand = op.state_operand() + result - 1;
      inputs[operand] =
          results.emplace_back(ToUpdate(node_->operands[operand], result));
    }
    Emit(op, std::move(inputs), results[0]);
    return results;
  }

  std::vector<View> LowerOp(const Recurrence& op) {
    std::vector<View> inputs = Operands();
    const View state = inputs[Recurrence::kState] =
        ToUpdate(node_->operands[Recurrence::kState], 1);
    return {Emit(op, std::move(inputs), NewResult()), state};
  }

  View LowerOp(const AllReduce& op) {
    const View& part = Operand(0);
    const View sum = IsDense(part) && IsSoleReadOfResult(node_->operands[0])
                         ? part
                         : Copy(part, NewDense(ResultType()));
    return Emit(op, {sum}, sum);
  }

  View LowerOp(const AllGather& op) {
    Type type = graph_.body.type(node_->operands[0]);
    const View part =
        IsDense(Operand(0)) ? Operand(0) : Copy(Operand(0), NewDense(type));
    type.shape.insert(type.shape.begin(), op.ranks);
    std::vector<int64_t> order(type.rank());
    std::iota(order.begin(), order.end(), 0);
    std::rotate(order.begin(), order.begin() + 1, order.begin() + op.axis + 1);
    return Reshaped(Emit(op, {part}, NewDense(type)).Transposed(order));
  }

  // Refused before they get here.
  static View LowerOp(const Opaque&) { return {}; }
  static View LowerOp(const Branch&) { return {}; }
  static View LowerOp(const Measure&) { return {}; }
  static View LowerOp(const If&) { return {}; }
  static View LowerOp(const Loop&) { return {}; }
  static View LowerOp(const Dequantize&) { return {}; }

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
      if (value == wanted || !input_views_.contains(wanted.buffer)) {
        Copy(value, wanted);
      } else {
        // Another commit may overwrite an input that this one reads.
        commits.emplace_back(input_views_.contains(value.buffer)
                                 ? Copy(value, NewScratch(type))
                                 : value,
                             wanted);
      }
    }
    const size_t first = program_.instructions.size();
    for (const auto& [from, to] : commits) Copy(from, to);
    for (size_t i = first; i < program_.instructions.size(); ++i)
      program_.instructions[i].commits = true;
  }

  std::set<int> by_column_;  // Constants.
  std::set<int> turned_;  // Transposes of constants, which fused products read.
  size_t next_input_ = 0;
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
