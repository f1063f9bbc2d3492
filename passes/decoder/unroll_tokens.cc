#include "graft/passes/decoder/unroll_tokens.h"

#include <algorithm>
#include <map>
#include <set>

#include "graft/ir/decoder_names.h"
#include "graft/ir/folding_builder.h"
#include "graft/ir/support/status.h"
#include "graft/ir/view.h"
#include "graft/passes/decoder/binding.h"
#include "graft/passes/decoder/edits.h"
#include "graft/passes/decoder/history.h"
#include "graft/passes/decoder/shift_register.h"
#include "graft/passes/decoder/token_axis.h"

namespace graft {
namespace {

// What stands for a value of the step.
struct Unrolled {
  enum class Kind : uint8_t {
    kWaiting,  // For the input of a shift register.
    kSame,     // For all tokens.
    kEach,     // With a first axis of tokens.
    kPast,     // A cache, before the first token.
    kHistory,  // As the last token has it; the others have a start of it.
    kFirst,    // A recurrent state, before the first token.
    kLast,     // The same, after the last.
  };
  Kind kind = Kind::kWaiting;
  Value value;
  HistoryStride stride;
  View state;  // Where its elements lie in the input that is the `buffer`.
};

using Kind = Unrolled::Kind;

class Unroller {
 public:
  Unroller(const Graph& step, bool narrow)
      : step_(step), body_(step.body), narrow_(narrow), b_(step.symbols) {}

  absl::StatusOr<Graph> Run() {
    for (const Value input : body_.parameters()) AddInput(input);
    const Value logits = body_.results[0];
    std::vector<int> waiting;
    for (int id = 0; id < std::ssize(body_.nodes); ++id) {
      if (body_.nodes[id].Is<Parameter>() || id == logits.node) continue;
      waiting.push_back(id);
      do {
        std::erase_if(waiting, [&](int next) { return Visit(next); });
      } while (OpenShiftRegister());
      GRAFT_RETURN_IF_ERROR(b_.status());
    }
    if (!waiting.empty()) Refuse(body_.nodes[waiting[0]]);
    std::vector<std::pair<std::string, Value>> outputs = {
        {step_.result_names[0], LastLogits(body_.node(logits))}};
    for (size_t i = 1; i < body_.results.size() - real_.valid(); ++i)
      outputs.emplace_back(step_.result_names[i], StateAfter(i));
    return b_.Finish(outputs, step_.symbols);
  }

 private:
  struct Register {
    ShiftRegister shift;
    Value before;  // The input.
    Value after;
  };

  Value Refuse(const Node& node) {
    b_.Fail(Unimplemented("{} may need the tokens one after another",
                          node.ToString()));
    return {};
  }

  static View WholeState(Value input, const Shape& shape) {
    return {input.node, DType::kF32, 0, shape, DenseStrides(shape)};
  }

  void AddInput(Value input) {
    const Node& node = body_.node(input);
    const Type& type = node.types[0];
    if (node.name == kInputIds) {
      const Value ids =
          b_.Input(node.name, {type.dtype, {type.shape[0], new_}});
      of_[input] = {Kind::kEach, axis_.OutOf(ids, 1)};
      return;
    }
    if (node.name == kAttentionMask) {
      of_[input] = {
          Kind::kHistory,
          b_.Input(node.name, {type.dtype, {type.shape[0], past_ + new_}}),
          StrideOfAxis(type.shape, 1)};
      if (!of_[input].stride) Refuse(node);
      return;
    }
    const Value own = b_.Input(node.name, type);
    const Value present = node.name.starts_with(kPastPrefix)
                              ? step_.FindResult(PresentName(node.name))
                              : Value{};
    if (present.valid()) presents_[input] = present;
    if (ElementCount(type.shape).Uses(kPastSymbol)) {
      of_[input] = {Kind::kPast, own};
    } else if (!present.valid() || present == input) {
      of_[input] = {Kind::kSame, own};
    } else if (const auto shift = FindShiftRegister(body_, input, present)) {
      registers_[input] = {*shift, own};
    } else {
      of_[input] = {Kind::kFirst, own, {}, WholeState(input, type.shape)};
    }
  }

  // Zero for the tokens of padding. The rows are the first axis of a token.
  Value OfRealTokens(Value x, const Node& node) {
    if (!real_.valid() || !b_.status().ok()) return x;
    const Type type = b_.type(x);
    const Dim& rows = body_.type(real_).shape[0];
    if (type.rank() < 2 || (type.shape[1] != rows && type.shape[1] != 1) ||
        of_[real_].kind != Kind::kEach)
      return Refuse(node);
    Shape shape = {new_, rows};
    shape.resize(type.rank(), 1);
    return b_.Apply(Fn::kSelect, {b_.ReshapeTo(of_[real_].value, shape), x,
                                  b_.Scalar(type.dtype, 0)});
  }

  // Once its input is known for all tokens, so is what it holds at each.
  bool OpenShiftRegister() {
    for (auto& [input, held] : registers_) {
      const int64_t axis = held.shift.axis;
      if (held.after.valid() || of_[held.shift.input].kind != Kind::kEach)
        continue;
      const int64_t length = body_.type(input).shape[axis].offset();
      const Value added =
          OfRealTokens(of_[held.shift.input].value, body_.node(input));
      const Value all =
          b_.Add(Concat{0}, {axis_.Move(held.before, axis, 0),
                             axis_.Move(axis_.Into(added, axis), axis, 0)});
      std::vector<Value> taps;
      taps.reserve(length);
      for (int64_t tap = 0; tap < length; ++tap) {
        taps.push_back(axis_.OutOf(
            axis_.Move(b_.Add(Slice{0, tap, new_}, {all}), 0, axis), axis));
      }
      of_[input] = {Kind::kEach, b_.Add(Concat{axis + 1}, taps)};
      held.after = axis_.Move(b_.Add(Slice{0, new_, length}, {all}), 0, axis);
      return b_.status().ok();
    }
    return false;
  }

  // False if it has to wait.
  bool Visit(int id) {
    Node node = body_.nodes[id];
    std::vector<Unrolled> operands;
    for (Value& operand : node.operands)
      operand = operands.emplace_back(of_[operand]).value;
    const auto count = [&](Kind kind) {
      return std::ranges::count(operands, kind, &Unrolled::kind);
    };
    if (count(Kind::kWaiting) > 0) return false;
    b_.set_default_name(node.name);
    const auto varying = std::ssize(operands) - count(Kind::kSame);
    const bool grows = SymbolsOf(node).contains(kPastSymbol);
    Unrolled& result = of_[{id}];
    if (!node.regions.empty() || node.Is<Opaque>()) {
      Refuse(node);
    } else if (node.Is<Attention>() && varying > 0) {
      result = {Kind::kEach, Attend(body_.nodes[id], operands)};
    } else if (node.Is<LinearAttention>() && varying > 0) {
      Recur(id, operands);
    } else if (count(Kind::kFirst) + count(Kind::kLast) > 0) {
      result = LayOutState(node, operands[0]);
    } else if (count(Kind::kPast) > 0) {
      result = Append(id, operands);
    } else if (node.Is<Size>() && grows) {
      result = {Kind::kEach, Positions(node)};
    } else if (TakesOwnEntry(body_.nodes[id])) {
      const int64_t axis = node.As<Slice>()->axis;
      result = {
          Kind::kEach,
          axis_.OutOf(b_.Add(Slice{axis, past_, new_}, node.operands), axis)};
    } else if (grows || count(Kind::kHistory) > 0) {
      result = count(Kind::kEach) > 0 ? Unrolled{Kind::kHistory, Refuse(node)}
                                      : OnHistory(id, node, operands);
    } else if (varying > 0) {
      std::vector<bool> differ;
      differ.reserve(operands.size());
      for (const Unrolled& x : operands)
        differ.push_back(x.kind == Kind::kEach);
      const std::optional<Value> each = axis_.Apply(node, differ);
      result = {Kind::kEach, each ? *each : Refuse(node)};
    } else {
      for (const Value same : b_.AddNode(std::move(node)))
        of_[{id, same.index}] = {Kind::kSame, same};
    }
    return true;
  }

  // Of a table by position, or of a history.
  bool TakesOwnEntry(const Node& node) {
    const auto* op = node.As<Slice>();
    if (op == nullptr || op->start != past_ || op->length != 1) return false;
    const Unrolled& from = of_[node.operands[0]];
    return from.kind == Kind::kSame ||
           (from.kind == Kind::kHistory &&
            from.stride ==
                StrideOfAxis(body_.type(node.operands[0]).shape, op->axis));
  }

  Value Positions(const Node& node) {
    const Dim& first = node.As<Size>()->value;
    const Dim step = first.Substitute({{kPastSymbol, past_ + 1}}) - first;
    if (!step.is_constant()) return Refuse(node);
    return b_.Apply(Fn::kAdd, {b_.Apply(Fn::kMul, b_.Add(Iota{new_}),
                                        static_cast<double>(step.offset())),
                               b_.Add(Size{first})});
  }

  // Later tokens see this one's entry only if it is the one that is kept.
  Unrolled Append(int id, const std::vector<Unrolled>& parts) {
    const Node& node = body_.nodes[id];
    const Shape& shape = node.types[0].shape;
    const auto* op = node.As<Concat>();
    const HistoryStride stride =
        op == nullptr ? std::nullopt : StrideOfAxis(shape, op->axis);
    const auto present = presents_.find(node.operands[0]);
    if (!stride || parts.size() != 2 || parts[1].kind != Kind::kEach ||
        present == presents_.end() || present->second != Value{id})
      return {Kind::kHistory, Refuse(node)};
    // Padding has no weight, but NaN in its entries would spread.
    const bool by_row = real_.valid() && shape[0] == body_.type(real_).shape[0];
    const Value added =
        by_row ? OfRealTokens(parts[1].value, node) : parts[1].value;
    return {Kind::kHistory,
            b_.Add(*op, {parts[0].value, axis_.Into(added, op->axis)}), stride};
  }

  Unrolled OnHistory(int id, Node node, const std::vector<Unrolled>& operands) {
    std::vector<HistoryStride> strides(operands.size());
    std::ranges::transform(operands, strides.begin(), &Unrolled::stride);
    const HistoryStride stride =
        StrideOfResult(body_, body_.nodes[id], strides);
    if (!stride) return {Kind::kHistory, Refuse(node)};
    ForEachDim(node.op, [&](Dim& size) {
      size = size.Substitute({{kPastSymbol, past_ + new_ - 1}});
    });
    return {Kind::kHistory, b_.Add(node.op, node.operands), stride};
  }

  Unrolled LayOutState(const Node& node, Unrolled state) {
    std::optional<View> view;
    if (node.Is<Cast>() && IsFloat(node.types[0].dtype)) view = state.state;
    if (node.Is<Reshape>() || node.Is<Transpose>())
      view = state.state.After(node);
    state.value = view ? b_.Add(node.op, node.operands) : Refuse(node);
    state.state = view.value_or(View{});
    return state;
  }

  // Whether what the op does with a key could depend on the tokens beside its
  // query in one call.
  static bool CountsQueries(const Attention& op) {
    const bool may_hide =
        !op.program.empty() || std::ranges::any_of(op.inputs, [](auto input) {
          return input != AttentionInput::kSinks &&
                 input != AttentionInput::kAlibi;
        });
    return op.offset != 0 || op.log_sum_exp ||
           (may_hide && op.averages_empty_rows()) ||
           std::ranges::any_of(op.program, [](const ScoreTerm& term) {
             return term.kind == TermKind::kQuery ||
                    (term.kind == TermKind::kSide && !term.of.empty());
           });
  }

  Value Attend(const Node& node, const std::vector<Unrolled>& given) {
    Attention op = *node.As<Attention>();
    // Only padding sees no key, and nothing reads what it gets.
    if (real_.valid())
      op.empty_row = op.guards_nan() ? EmptyRow::kGuarded : EmptyRow::kZero;
    if (given[0].kind != Kind::kEach || node.types[0].shape[2] != 1 ||
        CountsQueries(op) ||
        op.Find(AttentionInput::kKeyLength, given) != nullptr ||
        op.Find(AttentionInput::kKeyList, given) != nullptr)
      return Refuse(node);
    std::vector<Value> operands = {axis_.Into(given[0].value, 2)};
    for (size_t i = 1; i < given.size(); ++i) {
      const Shape& shape = body_.type(node.operands[i]).shape;
      const bool by_key = given[i].kind == Kind::kHistory &&
                          shape.size() == 4 &&
                          given[i].stride == StrideOfAxis(shape, i < 3 ? 2 : 3);
      if (!by_key && (i < 3 || given[i].kind != Kind::kSame))
        return Refuse(node);
      operands.push_back(given[i].value);
    }
    op.causal = true;
    return axis_.OutOf(b_.Add(op, operands), 2);
  }

  bool HasRowsFirst(const View& state) const {
    return state.shape[0] == body_.type(real_).shape[0] &&
           state.shape[0] * state.strides[0] == ElementCount(state.shape);
  }

  void Recur(int id, const std::vector<Unrolled>& given) {
    const Node& node = body_.nodes[id];
    const LinearAttention& op = *node.As<LinearAttention>();
    if (!op.is_recurrence() || node.types[0].shape[2] != 1 ||
        given.back().kind != Kind::kFirst ||
        !threaded_.insert(given.back().state.buffer).second ||
        (real_.valid() && !HasRowsFirst(given.back().state))) {
      Refuse(node);
      return;
    }
    std::vector<Value> operands;
    for (size_t i = 0; i < op.state_operand(); ++i) {
      Shape all = body_.type(node.operands[i]).shape;
      all.insert(all.begin(), new_);
      const Value x = given[i].kind == Kind::kEach ? given[i].value
                      : given[i].kind == Kind::kSame
                          ? b_.Add(Broadcast{all}, {given[i].value})
                          : Refuse(node);
      const bool narrows = narrow_ && b_.type(x).dtype == DType::kF32 &&
                           i < LinearAttention::kDecayOperand;
      // A state of zeros stays so without keys and values.
      const Value real = i == 1 || i == 2 ? OfRealTokens(x, node) : x;
      operands.push_back(
          axis_.Into(narrows ? b_.CastTo(real, DType::kBF16) : real, 2));
    }
    operands.push_back(given.back().value);
    std::vector<Value> results = b_.AddNode({op, operands});
    results.resize(2);
    of_[{id}] = {Kind::kEach,
                 b_.CastTo(axis_.OutOf(results[0], 2), node.types[0].dtype)};
    of_[{id, 1}] = {Kind::kLast, results[1], {}, given.back().state};
  }

  Value LastLogits(const Node& slice) {
    if (!slice.Is<Slice>() || of_[slice.operands[0]].kind != Kind::kEach)
      return Refuse(slice);
    const Dim last = Dim::Symbol(kLastSymbol);
    return b_.Add(Slice{0, new_ - last, last}, {of_[slice.operands[0]].value});
  }

  // Each token must have found what the one before it would have left.
  Value StateAfter(size_t position) {
    const Value result = body_.results[position];
    const Value input =
        step_.FindParameter(PastName(step_.result_names[position]));
    if (registers_.contains(input)) return registers_.at(input).after;
    const Node& node = body_.node(result);
    const Unrolled& own = of_[result];
    const bool goes_on = own.kind == Kind::kHistory
                             ? node.Is<Concat>() && node.operands[0] == input
                         : own.kind == Kind::kLast
                             ? SamePlaces(own.state, of_[input].state)
                             : result == input;
    return goes_on ? own.value : Refuse(node);
  }

  static bool SamePlaces(View a, const View& b) {
    for (int axis = 0; a.shape == b.shape && axis < a.rank(); ++axis) {
      if (a.shape[axis] == 1) a.strides[axis] = b.strides[axis];
    }
    return a == b;
  }

  const Graph& step_;
  const Region& body_;
  bool narrow_;
  const Dim past_ = Dim::Symbol(kPastSymbol);
  const Dim new_ = Dim::Symbol(kNewSymbol);
  const Value real_ = step_.FindResult(kRealTokens);
  FoldingBuilder b_;
  TokenAxis axis_{b_, new_};
  std::map<Value, Unrolled> of_;
  std::map<Value, Register> registers_;
  std::map<Value, Value> presents_;  // By input.
  std::set<int> threaded_;           // The inputs that a recurrence has taken.
};

}  // namespace

absl::StatusOr<Graph> UnrollTokens(const Graph& step,
                                   const UnrollOptions& options) {
  for (const auto& [name, range] : step.symbols) {
    if (name == kLaterSymbol || name.starts_with(kHeldPrefix))
      return Unimplemented("the step reads the size {}", name);
  }
  GRAFT_ASSIGN_OR_RETURN(Graph graph,
                         SubstituteSymbols(step, {{kNewSymbol, 1}}));
  GRAFT_ASSIGN_OR_RETURN(graph, Simplify(graph));
  GRAFT_ASSIGN_OR_RETURN(
      graph, WithAttentionOps(graph, [](const Node&) { return true; }));
  graph.symbols[kNewSymbol] = {1, options.most_tokens};
  const bool in_bf16 =
      std::ranges::any_of(graph.body.nodes, [](const Node& node) {
        return node.Is<MatMul>() && node.types[0].dtype == DType::kBF16;
      });
  return Unroller(graph, options.narrow && in_bf16).Run();
}

}  // namespace graft
