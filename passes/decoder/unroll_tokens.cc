#include "graft/passes/decoder/unroll_tokens.h"

#include <algorithm>

#include "graft/ir/decoder_names.h"
#include "graft/ir/support/status.h"
#include "graft/passes/decoder/unroller.h"

namespace graft {
namespace {

// The tokens follow the `past` ones, and a history is as the last has it.
class PromptUnroller : Unroller {
 public:
  PromptUnroller(const Graph& step, bool narrow) : Unroller(step, narrow) {}

  absl::StatusOr<Graph> Run() {
    for (const Value input : body_.parameters()) AddInput(input);
    VisitNodes();
    GRAFT_RETURN_IF_ERROR(b_.status());
    const Dim last = Dim::Symbol(kLastSymbol);
    const Value logits = of_[body_.node(body_.results[0]).operands[0]].value;
    std::vector<std::pair<std::string, Value>> outputs = {
        {step_.result_names[0], b_.Add(Slice{0, new_ - last, last}, {logits})}};
    for (size_t i = 1; i < body_.results.size() - real_.valid(); ++i) {
      const std::string& name = step_.result_names[i];
      outputs.emplace_back(name,
                           StateAfter(step_.FindParameter(PastName(name))));
    }
    return b_.Finish(outputs, step_.symbols);
  }

 private:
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
    if (ElementCount(type.shape).Uses(kPastSymbol)) {
      of_[input] = {Kind::kPast, own};
    } else if (!PresentOf(input).valid() || PresentOf(input) == input) {
      of_[input] = {Kind::kSame, own};
    } else {
      AddState(input, own);
    }
  }

  Value Positions(const Dim& size) override {
    const Dim step = size.Substitute({{kPastSymbol, past_ + 1}}) - size;
    if (!step.is_constant()) {
      b_.Fail(Unimplemented("the size {} may need the tokens one after another",
                            size.ToString()));
      return {};
    }
    return b_.Apply(Fn::kAdd, {b_.Apply(Fn::kMul, b_.Add(Iota{new_}),
                                        static_cast<double>(step.offset())),
                               b_.Add(Size{size})});
  }

  Value OwnEntries(const Unrolled& table, int64_t axis) override {
    return axis_.OutOf(b_.Add(Slice{axis, past_, new_}, {table.value}), axis);
  }

  Unrolled Append(int id, const Operands& parts) override {
    const Node& node = body_.nodes[id];
    const HistoryStride stride = StrideOfAppend(id, parts);
    if (!stride) return {Kind::kHistory, Refuse(node)};
    // Padding has no weight, but NaN in its entries would spread.
    const bool by_row =
        real_.valid() && node.types[0].shape[0] == body_.type(real_).shape[0];
    const Value added =
        by_row ? OfRealTokens(parts[1].value, node) : parts[1].value;
    const Concat& op = *node.As<Concat>();
    return {Kind::kHistory,
            b_.Add(op, {parts[0].value, axis_.Into(added, op.axis)}), stride};
  }

  Unrolled OnHistory(int id, Node node, const Operands& operands) override {
    const HistoryStride stride = StrideOnHistory(id, operands);
    if (!stride) return {Kind::kHistory, Refuse(node)};
    ForEachDim(node.op, [&](Dim& size) {
      size = size.Substitute({{kPastSymbol, past_ + new_ - 1}});
    });
    return {Kind::kHistory, b_.Add(node.op, node.operands), stride};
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

  Value Attend(const Node& node, const Operands& given) override {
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
};

}  // namespace

absl::StatusOr<Graph> UnrollTokens(const Graph& step,
                                   const UnrollOptions& options) {
  for (const auto& [name, range] : step.symbols) {
    if (name == kLaterSymbol || name.starts_with(kHeldPrefix))
      return Unimplemented("the step reads the size {}", name);
  }
  GRAFT_ASSIGN_OR_RETURN(Graph graph, ForOneToken(step));
  graph.symbols[kNewSymbol] = {1, options.most_tokens};
  return PromptUnroller(graph, options.narrow).Run();
}

}  // namespace graft
