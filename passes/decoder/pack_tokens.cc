#include "graft/passes/decoder/pack_tokens.h"

#include <algorithm>

#include "graft/ir/decoder_names.h"
#include "graft/ir/support/status.h"
#include "graft/passes/decoder/edits.h"
#include "graft/passes/decoder/paged_attention.h"
#include "graft/passes/decoder/unroller.h"

namespace graft {
namespace {

// What the packed op lacks of an attention op, or null.
const char* Unpaged(const Attention& op, const Shape& query, const Shape& key) {
  using enum AttentionInput;
  const auto has = [&](AttentionInput input) {
    return std::ranges::count(op.inputs, input) > 0;
  };
  if (!op.program.empty()) return "a score program";
  if (has(kMask)) return "a mask that is not proved";
  if (has(kKeyLength) || has(kKeyList) || op.offset != 0)
    return "its own choice of keys";
  if (op.log_sum_exp || op.latent) return "keys in several parts";
  if (has(kAlibi) && has(kSinks)) return "both ALiBi and sinks";
  if (query[2] != 1) return "several queries for a token";
  if (op.head_order == HeadOrder::kTiled && key[1] != 1 && key[1] != query[1])
    return "tiled heads";
  return nullptr;
}

// Each token is at a position of its own. A history that comes from a cache is
// known only by each token's own entry, which is what the pages then hold. Any
// other is also known whole, for a request of the capacity.
class Packer : Unroller {
 public:
  Packer(const Graph& step, const PackOptions& options)
      : Unroller(step, options.narrow), options_(options) {}

  absl::StatusOr<PackedGraph> Run() {
    FindSharedWork();
    for (const Value input : body_.parameters()) AddInput(input);
    VisitNodes();
    GRAFT_RETURN_IF_ERROR(b_.status());
    const Value logits =
        Picked(of_[body_.node(body_.results[0]).operands[0]].value);
    const Shape shape = b_.type(logits).shape;
    std::vector<std::pair<std::string, Value>> outputs = {
        {std::string(kLogits), b_.ReshapeTo(logits, {shape[0], shape.back()})}};
    outputs.insert(outputs.end(), paged_.results().begin(),
                   paged_.results().end());
    WriteStates(outputs);
    GRAFT_ASSIGN_OR_RETURN(
        packed_.graph,
        b_.Finish(outputs, {{kNewSymbol, step_.symbols.at(kNewSymbol)}}));
    return std::move(packed_);
  }

 private:
  bool OneRequest() const {
    return options_.recurrent == RecurrentTokens::kOneRequest;
  }
  Dim StateRows() const { return OneRequest() ? 1 : new_; }

  // What no state depends on is needed only for the tokens that are picked.
  void FindSharedWork() {
    shared_.resize(body_.nodes.size());
    for (const Value result : std::span(body_.results).subspan(1))
      shared_[result.node] = true;
    for (size_t id = shared_.size(); id-- > 0;) {
      const Node& node = body_.nodes[id];
      if (!shared_[id] && !node.IsAttention() && !node.Is<Recurrence>())
        continue;
      shared_[id] = true;
      for (const Value operand : node.operands) shared_[operand.node] = true;
    }
  }

  Value Picked(Value each) {
    if (options_.picks_all || b_.type(each).rank() == 0 ||
        b_.type(each).shape[0] == picks_)
      return each;
    return b_.Add(Gather{0}, {each, paged_.Indices(kPackedPicks, {picks_})});
  }

  void AddInput(Value input) {
    const Node& node = body_.node(input);
    const Type& type = node.types[0];
    if (node.name == kInputIds) {
      of_[input] = {Kind::kEach,
                    b_.ReshapeTo(b_.Input(kPackedTokens, {type.dtype, {new_}}),
                                 {new_, 1, 1})};
    } else if (ElementCount(type.shape).Uses(kPastSymbol)) {
      of_[input] = {Kind::kPast};
    } else if (PresentOf(input) == input || ElementCount(type.shape) == 0) {
      of_[input] = {Kind::kSame,
                    b_.Add(Broadcast{type.shape}, {b_.Scalar(type.dtype, 0)})};
    } else if (PresentOf(input).valid()) {
      ReadState(input);
    } else {
      Refuse(node);
    }
  }

  void ReadState(Value input) {
    const Type& type = body_.type(input);
    const Pool& pool = packed_.pools.emplace_back(Pool{
        fmt::format("pool.{}", packed_.pools.size()),
        {type.dtype, {Dim::Symbol(kSlotsSymbol), ElementCount(type.shape)}}});
    states_.emplace_back(input, pool);
    const Value rows = b_.Add(
        Gather{0},
        {b_.Input(fmt::format("{}.{}", kStateFrom, pool.name), pool.type),
         paged_.Indices(kStateFrom, {StateRows()})});
    if (OneRequest()) return AddState(input, b_.ReshapeTo(rows, type.shape));
    of_[input] = {Kind::kEach, b_.ReshapeTo(rows, axis_.Before(type.shape))};
  }

  // After all else, since a state is read where it is written.
  void WriteStates(std::vector<std::pair<std::string, Value>>& outputs) {
    std::vector<Value> updates;
    updates.reserve(states_.size());
    for (const auto& [input, pool] : states_) {
      updates.push_back(b_.ReshapeTo(
          OneRequest() ? StateAfter(input) : ForEach(PresentOf(input)),
          {StateRows(), pool.type.shape[1]}));
    }
    for (size_t i = 0; i < states_.size(); ++i) {
      const Pool& pool = states_[i].second;
      const Value slots =
          b_.Add(Broadcast{{StateRows(), pool.type.shape[1]}},
                 {b_.ReshapeTo(paged_.Indices(kStateTo, {StateRows()}),
                               {StateRows(), 1})});
      outputs.emplace_back(
          pool.name, b_.Add(Scatter{0}, {b_.Input(pool.name, pool.type), slots,
                                         updates[i]}));
    }
  }

  // A value of the step, with the axis of tokens.
  Value ForEach(Value value) {
    const Unrolled& own = of_[value];
    if (own.kind == Kind::kEach) return own.value;
    if (own.kind != Kind::kSame) return Refuse(body_.node(value));
    return b_.Add(Broadcast{axis_.Before(body_.type(value).shape)},
                  {own.value});
  }

  Value Positions(const Dim& size) override {
    Value sum = b_.Scalar(DType::kI64, static_cast<double>(size.offset()));
    for (size_t i = 0; i < size.terms().size(); ++i) {
      const Dim::Term& term = size.terms()[i];
      Value product = Factor(term.atoms[0]);
      for (const Dim::Atom& atom : std::span(term.atoms).subspan(1))
        product = b_.Apply(Fn::kMul, {product, Factor(atom)});
      if (term.coefficient != 1)
        product =
            b_.Apply(Fn::kMul, product, static_cast<double>(term.coefficient));
      sum = i == 0 && size.offset() == 0 ? product
                                         : b_.Apply(Fn::kAdd, {sum, product});
    }
    return sum;
  }

  Value Factor(const Dim::Atom& atom) {
    using enum Dim::AtomKind;
    if (atom.kind == kSymbol && atom.name != kPastSymbol)
      b_.Fail(Unimplemented("the step reads the size {}", atom.name));
    if (atom.kind == kSymbol)
      return b_.CastTo(paged_.Indices(kPackedPositions, {new_}), DType::kI64);
    const Value left = Positions(atom.args[0]);
    const Value right = Positions(atom.args[1]);
    if (atom.kind != kFloorDiv)
      return b_.Apply(atom.kind == kMin ? Fn::kMin : Fn::kMax, {left, right});
    const Value signed_rest = b_.Apply(Fn::kRem, {left, right});
    const Value rest =
        b_.Apply(Fn::kRem, {b_.Apply(Fn::kAdd, {signed_rest, right}), right});
    return b_.Apply(Fn::kDiv, {b_.Apply(Fn::kSub, {left, rest}), right});
  }

  Value OwnEntries(const Unrolled& table, int64_t axis) override {
    if (table.entries.valid()) return table.entries;
    return axis_.OutOf(b_.Add(Gather{axis}, {table.value, Positions(past_)}),
                       axis);
  }

  Unrolled Append(int id, const Operands& parts) override {
    const HistoryStride stride = StrideOfAppend(id, parts);
    if (!stride) return {Kind::kHistory, Refuse(body_.nodes[id])};
    return {
        .kind = Kind::kHistory, .stride = stride, .entries = parts[1].value};
  }

  Unrolled OnHistory(int id, Node node, const Operands& operands) override {
    Unrolled result{.kind = Kind::kHistory,
                    .stride = StrideOnHistory(id, operands)};
    if (!result.stride) return {Kind::kHistory, Refuse(node)};
    const auto with_past = [&](int64_t past) {
      Node fixed = node;
      const auto fix = [&](Dim& size) {
        size = size.Substitute({{kPastSymbol, past}});
      };
      ForEachDim(fixed.op, fix);
      std::ranges::for_each(fixed.types[0].shape, fix);
      return fixed;
    };
    if (std::ranges::all_of(node.operands, &Value::valid)) {
      result.value = b_.AddNode(with_past(options_.capacity - 1))[0];
      return result;
    }
    if (node.Is<CumSum>()) return {Kind::kHistory, Refuse(node)};
    Node own = with_past(0);
    std::vector<bool> differ;
    for (size_t i = 0; i < operands.size(); ++i) {
      differ.push_back(operands[i].kind == Kind::kHistory);
      if (differ[i]) own.operands[i] = EntriesOf(body_.nodes[id].operands[i]);
    }
    const std::optional<Value> entries =
        b_.status().ok() ? axis_.Apply(own, differ) : std::nullopt;
    result.entries = entries ? *entries : Refuse(node);
    return result;
  }

  Value EntriesOf(Value history) {
    const Unrolled& own = of_[history];
    if (own.entries.valid()) return own.entries;
    const Type& type = body_.type(history);
    for (int64_t axis = 0; axis < type.rank(); ++axis) {
      if (own.stride == StrideOfAxis(type.shape, axis))
        return OwnEntries(own, axis);
    }
    return Refuse(body_.node(history));
  }

  bool IsByKey(Value value, int64_t axis) {
    return of_[value].kind == Kind::kHistory && of_[value].stride &&
           of_[value].stride == StrideOfAxis(body_.type(value).shape, axis);
  }

  // Heads may be written as the batch of the op. `x` broadcasts to [batch,
  // heads, 1, n], and becomes [batch * heads, 1, n].
  Value ByHead(Value x, const Shape& query) {
    if (!b_.status().ok()) return {};
    const Dim last = b_.type(x).shape.back();
    return b_.ReshapeTo(b_.Add(Broadcast{{query[0], query[1], 1, last}}, {x}),
                        {query[0] * query[1], 1, last});
  }

  // An operand with a number for each head, as [batch * heads, 1, 1].
  Value OfHeads(const Node& node, AttentionInput input) {
    const Value* given = node.As<Attention>()->Find(input, node.operands);
    if (given == nullptr) return {};
    if (of_[*given].kind != Kind::kSame) return Refuse(node);
    const Shape& query = body_.type(node.operands[0]).shape;
    return ByHead(b_.ReshapeTo(of_[*given].value, {query[1], 1, 1}), query);
  }

  // Of a bias, and of ALiBi less what is the same for all keys of a token.
  Value BiasOf(const Node& node) {
    Value bias;
    if (const Value* given =
            node.As<Attention>()->Find(AttentionInput::kBias, node.operands)) {
      if (!IsByKey(*given, 3) || !of_[*given].value.valid())
        return Decline(node, "a bias that differs from query to query");
      bias = ByHead(of_[*given].value, body_.type(node.operands[0]).shape);
    }
    const Value slopes = OfHeads(node, AttentionInput::kAlibi);
    if (!slopes.valid()) return bias;
    const Value ramp = b_.Apply(
        Fn::kMul,
        {slopes, b_.CastTo(b_.Add(Iota{options_.capacity}), DType::kF32)});
    return bias.valid()
               ? b_.Apply(Fn::kAdd, {ramp, b_.CastTo(bias, DType::kF32)})
               : ramp;
  }

  Value Decline(const Node& node, const char* what) {
    b_.Fail(Unimplemented("{} has {}, which attention over pages does not take",
                          node.ToString(), what));
    return {};
  }

  Value Attend(const Node& node, const Operands&) override {
    const Attention& op = *node.As<Attention>();
    const std::vector<Type> types = body_.types(node.operands);
    if (const char* what = Unpaged(op, types[0].shape, types[1].shape))
      return Decline(node, what);
    if (!IsByKey(node.operands[1], 2) || !IsByKey(node.operands[2], 2))
      return Refuse(node);
    const auto by_head = [&](size_t i) {
      const Shape& shape = types[i].shape;
      return b_.ReshapeTo(
          i == 0 ? ForEach(node.operands[0]) : EntriesOf(node.operands[i]),
          {new_, shape[0] * shape[1], shape[3]});
    };
    Value sinks = OfHeads(node, AttentionInput::kSinks);
    if (sinks.valid()) sinks = b_.ReshapeTo(sinks, {b_.type(sinks).shape[0]});
    const Value output = paged_.Attend(
        op, {by_head(0), by_head(1), by_head(2), BiasOf(node), sinks});
    return b_.ReshapeTo(output, axis_.Before(node.types[0].shape));
  }

  // The tokens become the op's batch.
  void OnBatch(int id) {
    Node node = body_.nodes[id];
    const Dim batch = node.types[0].shape[0];
    for (Value& operand : node.operands) {
      Shape shape = body_.type(operand).shape;
      if (shape.size() < 3 || shape[0] != batch) Refuse(node);
      if (!b_.status().ok()) return;
      shape[0] = batch * new_;
      operand = b_.ReshapeTo(ForEach(operand), shape);
    }
    for (const Value result : b_.AddNode({node.op, node.operands})) {
      of_[{id, result.index}] = {
          Kind::kEach,
          b_.ReshapeTo(result, axis_.Before(node.types[result.index].shape))};
    }
  }

  void Recur(int id, const Operands& given) override {
    OneRequest() ? Unroller::Recur(id, given) : OnBatch(id);
  }

  std::optional<Value> OnEach(int id, Node node,
                              const std::vector<bool>& differ) override {
    if (node.Is<Recurrence>() && !OneRequest()) {
      OnBatch(id);
      return of_[{id}].value;
    }
    if (options_.picks_all || shared_[id])
      return axis_.Apply(std::move(node), differ);
    for (size_t i = 0; i < differ.size(); ++i) {
      if (differ[i]) node.operands[i] = Picked(node.operands[i]);
    }
    return TokenAxis(b_, picks_).Apply(std::move(node), differ);
  }

  const PackOptions& options_;
  const Dim picks_ = Dim::Symbol(kPicksSymbol);
  PackedGraph packed_;
  PagedAttention paged_{b_, options_, packed_};
  std::vector<bool> shared_;  // By node.
  std::vector<std::pair<Value, Pool>> states_;
};

}  // namespace

std::string PagesSymbol(size_t group) { return fmt::format("pages_{}", group); }

std::string OfGroup(std::string_view input, size_t group) {
  return fmt::format("{}.{}", input, group);
}

absl::StatusOr<Graph> TokenStep(const Graph& step) {
  // Masks are proved best while there may be many queries.
  GRAFT_ASSIGN_OR_RETURN(
      Graph graph, WithAttentionOps(step, [](const Node&) { return true; }));
  GRAFT_ASSIGN_OR_RETURN(graph, SubstituteSymbols(graph, {{kLaterSymbol, 0}}));
  return ForOneToken(graph);
}

absl::StatusOr<PackedGraph> PackTokens(Graph step, const PackOptions& options) {
  step.symbols[kNewSymbol] = {1, options.most_tokens};
  return Packer(step, options).Run();
}

}  // namespace graft
