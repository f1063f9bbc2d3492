#include "graft/ir/decompose.h"

#include <limits>

namespace graft {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

class AttentionDecomposer {
 public:
  AttentionDecomposer(Builder& builder, const Attention& op,
                      std::span<const Value> operands)
      : b_(builder),
        op_(op),
        operands_(operands),
        query_(builder.type(operands[0])),
        keys_(builder.type(operands[1]).shape[2]),
        dtype_(query_.dtype == DType::kF64 ? DType::kF64 : DType::kF32) {}

  Value Scores() {
    const Value keys = op_.latent
                           ? b_.Add(Concat{3}, {operands_[2], operands_[1]})
                           : operands_[1];
    const Value products =
        PerHeadProduct(b_, op_.head_order, b_.CastTo(operands_[0], dtype_),
                       b_.Permute(b_.CastTo(keys, dtype_), {0, 1, 3, 2}));
    const Value scores = Modify(products);
    return Input(AttentionInput::kKeyLength) == nullptr
               ? scores
               : Where(live_, scores, -kInfinity);
  }

  Value Weights() { return Normalise(Scores()); }

  std::vector<Value> Build() {
    const Value scores = Scores();
    Value values = b_.CastTo(operands_[2], dtype_);
    if (Input(AttentionInput::kKeyLength) != nullptr) {
      values =
          Where(b_.Apply(Fn::kLt, {b_.ReshapeTo(key_, {keys_, 1}), length_}),
                values, 0);
    }
    std::vector<Value> results = {
        b_.CastTo(PerHeadProduct(b_, op_.head_order, Normalise(scores), values),
                  query_.dtype)};
    if (op_.log_sum_exp) results.push_back(LogSumExp(b_, WithSinks(scores)));
    return results;
  }

 private:
  const Value* Input(AttentionInput input) const {
    return op_.Find(input, operands_);
  }

  Value Where(Value keep, Value value, double otherwise) {
    return b_.Apply(Fn::kSelect, {keep, value, b_.Scalar(dtype_, otherwise)});
  }

  Value PerHead(Value vector) {
    return b_.ReshapeTo(b_.CastTo(vector, dtype_), {query_.shape[1], 1, 1});
  }

  // Broadcasts against [batch, heads, queries, keys].
  Value LiveLength() {
    const Value* given = Input(AttentionInput::kKeyLength);
    if (given == nullptr) return b_.Add(Size{keys_});
    // Looking the length up among the possible ones refuses any other.
    const Value checked = b_.Add(Gather{}, {b_.Add(Iota{keys_ + 1}), *given});
    return b_.ReshapeTo(checked,
                        {ElementCount(b_.type(checked).shape), 1, 1, 1});
  }

  // 0, 1, ... along one axis of the scores.
  Value Along(int axis, const Dim& extent) {
    Shape shape(4, 1);
    shape[axis] = extent;
    return b_.ReshapeTo(b_.Add(Iota{extent}), shape);
  }

  Value LookUp(Value side, const std::vector<Value>& indices) {
    const Shape shape = b_.type(side).shape;
    std::vector<Value> operands = {side};
    for (size_t axis = 0; axis < indices.size(); ++axis) {
      const Value index = b_.CastTo(indices[axis], DType::kI64);
      operands.push_back(b_.Apply(Fn::kMin, {b_.Apply(Fn::kMax, index, 0),
                                             b_.Add(Size{shape[axis] - 1})}));
    }
    return indices.empty() ? side : b_.Add(Gather{}, operands);
  }

  Value Term(const ScoreTerm& term, DType type, const std::vector<Value>& of,
             Value scores, Value position) {
    switch (term.kind) {
      case TermKind::kScore:
        return scores;
      case TermKind::kBatch:
        return Along(0, query_.shape[0]);
      case TermKind::kHead:
        return Along(1, query_.shape[1]);
      case TermKind::kQuery:
        return Along(2, query_.shape[2]);
      case TermKind::kKey:
        return Along(3, keys_);
      case TermKind::kPosition:
        return position;
      case TermKind::kConstant:
        return b_.Scalar(type, term.value);
      case TermKind::kSide:
        return LookUp(op_.Sides(operands_)[term.side], of);
      case TermKind::kCast:
        return of[0];
      case TermKind::kApply:
        break;
    }
    return b_.Apply(term.fn, of);
  }

  Value RunProgram(Value scores, Value position) {
    if (op_.program.empty()) return scores;
    std::vector<Value> terms;
    for (const ScoreTerm& term : op_.program) {
      std::vector<Value> of;
      of.reserve(term.of.size());
      for (const int64_t earlier : term.of) of.push_back(terms[earlier]);
      const DType type = IsFloat(term.type) ? dtype_ : term.type;
      terms.push_back(b_.CastTo(Term(term, type, of, scores, position), type));
    }
    return b_.Add(Broadcast{b_.type(scores).shape}, {terms.back()});
  }

  // How often the list names each key, for each head.
  Value TimesListed(Value list) {
    Shape shape = b_.type(list).shape;
    const Value ones = b_.Add(Broadcast{shape}, {b_.Scalar(dtype_, 1)});
    list = b_.CastTo(list, DType::kI64);
    const Value spare = b_.Add(Size{keys_});
    const Value named = b_.Apply(Fn::kAnd, {b_.Apply(Fn::kGe, list, 0),
                                            b_.Apply(Fn::kLt, {list, spare})});
    shape[3] = keys_ + 1;
    const Value counts =
        b_.Add(Scatter{3, ScatterKind::kAdd},
               {b_.Add(Broadcast{shape}, {b_.Scalar(dtype_, 0)}),
                b_.Apply(Fn::kSelect, {named, list, spare}), ones});
    return ForEachHead(b_, op_.head_order,
                       b_.Add(Slice{.axis = 3, .length = keys_}, {counts}),
                       query_.shape[1]);
  }

  Value Modify(Value scores) {
    const Dim& queries = query_.shape[2];
    const Value first =
        b_.Apply(Fn::kAdd, {length_, b_.Add(Size{op_.offset - queries})});
    const Value position = b_.Apply(
        Fn::kAdd, {first, b_.ReshapeTo(b_.Add(Iota{queries}), {queries, 1})});
    const Value ahead = b_.Apply(Fn::kSub, {key_, position});
    scores = b_.Apply(Fn::kMul, scores, op_.scale);
    if (op_.softcap > 0) {
      scores = b_.Apply(Fn::kTanh, {b_.Apply(Fn::kDiv, scores, op_.softcap)});
      scores = b_.Apply(Fn::kMul, scores, op_.softcap);
    }
    if (const Value* slopes = Input(AttentionInput::kAlibi)) {
      scores = b_.Apply(
          Fn::kAdd, {scores, b_.Apply(Fn::kMul, {PerHead(*slopes),
                                                 b_.CastTo(ahead, dtype_)})});
    }
    if (const Value* bias = Input(AttentionInput::kBias))
      scores = b_.Apply(Fn::kAdd, {scores, b_.CastTo(*bias, dtype_)});
    if (const Value* mask = Input(AttentionInput::kMask))
      scores = Where(*mask, scores, op_.mask_fill);
    if (const Value* list = Input(AttentionInput::kKeyList)) {
      const Value times = TimesListed(*list);
      scores = Where(b_.Apply(Fn::kGt, times, 0),
                     b_.Apply(Fn::kAdd, {scores, b_.Apply(Fn::kLog, {times})}),
                     -kInfinity);
    }
    scores = RunProgram(scores, position);
    if (op_.causal)
      scores = Where(b_.Apply(Fn::kLe, ahead, 0), scores, -kInfinity);
    if (op_.window > 0) {
      Value shown = b_.Apply(Fn::kGt, {ahead, b_.Add(Size{-op_.window})});
      if (op_.kept_prefix > 0) {
        shown = b_.Apply(
            Fn::kOr,
            {shown, b_.Apply(Fn::kLt, {key_, b_.Add(Size{op_.kept_prefix})})});
      }
      scores = Where(shown, scores, -kInfinity);
    }
    return scores;
  }

  Value WithSinks(Value scores) {
    const Value* sinks = Input(AttentionInput::kSinks);
    if (sinks == nullptr) return scores;
    const Shape column = {query_.shape[0], query_.shape[1], query_.shape[2], 1};
    return b_.Add(Concat{3},
                  {scores, b_.Add(Broadcast{column}, {PerHead(*sinks)})});
  }

  Value Normalise(Value scores) {
    scores = WithSinks(scores);
    Value weights = b_.Add(Softmax{3}, {scores});
    if (Input(AttentionInput::kSinks) != nullptr)
      weights = b_.Add(Slice{.axis = 3, .length = keys_}, {weights});
    if (op_.empty_row == EmptyRow::kNan) return weights;
    if (op_.guards_nan()) {
      weights = b_.Apply(Fn::kSelect, {b_.Apply(Fn::kIsNan, {weights}),
                                       b_.Scalar(dtype_, 0), weights});
      if (!op_.averages_empty_rows()) return weights;
    }
    const Value empty = b_.Apply(
        Fn::kEq, b_.Add(Reduce{Reduction::kMax, 3}, {scores}), -kInfinity);
    Value instead = b_.Scalar(dtype_, 0);
    if (op_.averages_empty_rows()) {
      instead = Where(live_,
                      b_.Apply(Fn::kDiv, {b_.Scalar(dtype_, 1),
                                          b_.CastTo(length_, dtype_)}),
                      0);
    }
    return b_.Apply(Fn::kSelect, {empty, instead, weights});
  }

  Builder& b_;
  const Attention& op_;
  std::span<const Value> operands_;
  Type query_;
  Dim keys_;
  DType dtype_;
  Value length_ = LiveLength();
  Value key_ = b_.Add(Iota{keys_});
  Value live_ = b_.Apply(Fn::kLt, {key_, length_});
};

}  // namespace

Value PerHeadProduct(Builder& b, HeadOrder order, Value left, Value right) {
  const Shape l = b.type(left).shape;
  const Shape r = b.type(right).shape;
  if (!b.status().ok()) return {};
  const Dim group = FloorDiv(l[1], r[1]);
  const bool grouped = order == HeadOrder::kGrouped;
  left = b.ReshapeTo(
      left, {l[0], grouped ? r[1] : group, grouped ? group : r[1], l[2], l[3]});
  right = b.ReshapeTo(
      right, {r[0], grouped ? r[1] : 1, grouped ? 1 : r[1], r[2], r[3]});
  return b.ReshapeTo(b.Add(MatMul{}, {left, right}), {l[0], l[1], l[2], r[3]});
}

Value ForEachHead(Builder& b, HeadOrder order, Value x, const Dim& heads) {
  Shape shape = b.type(x).shape;
  if (shape[1] == heads) return x;
  Shape split = shape;
  const auto copies =
      split.insert(split.begin() + (order == HeadOrder::kGrouped ? 2 : 1), 1);
  x = b.ReshapeTo(x, split);
  *copies = FloorDiv(heads, shape[1]);
  shape[1] = heads;
  return b.ReshapeTo(b.Add(Broadcast{split}, {x}), shape);
}

Value LogSumExp(Builder& b, Value scores) {
  const int64_t last = b.type(scores).rank() - 1;
  const Value zero = b.Scalar(b.type(scores).dtype, 0);
  const Value greatest = b.Add(Reduce{Reduction::kMax, last}, {scores});
  const Value seen = b.Apply(Fn::kNe, greatest, -kInfinity);
  const Value shift = b.Apply(Fn::kSelect, {seen, greatest, zero});
  const Value weights = b.Apply(Fn::kExp, {b.Apply(Fn::kSub, {scores, shift})});
  const Value log =
      b.Apply(Fn::kLog, {b.Add(Reduce{Reduction::kSum, last}, {weights})});
  const Value rounded = b.Apply(Fn::kAdd, {shift, log});
  const Value rest =
      b.Apply(Fn::kAdd, {b.Apply(Fn::kSub, {shift, rounded}), log});
  return b.Add(Concat{last},
               {rounded, b.Apply(Fn::kSelect, {seen, rest, zero})});
}

Value AttentionScores(Builder& builder, const Attention& op,
                      std::span<const Value> operands) {
  if (!builder.status().ok()) return {};
  return AttentionDecomposer(builder, op, operands).Scores();
}

Value AttentionWeights(Builder& builder, const Attention& op,
                       std::span<const Value> operands) {
  if (!builder.status().ok()) return {};
  return AttentionDecomposer(builder, op, operands).Weights();
}

Value DecomposeAttention(Builder& builder, const Attention& op,
                         std::span<const Value> operands) {
  if (!builder.status().ok()) return {};
  return AttentionDecomposer(builder, op, operands).Build()[0];
}

namespace {

// A fast op that is missing here fails to compile.
struct Decomposition {
  Builder& builder;
  const Node& node;
  const Builder::Rewriter& inner;

  std::vector<Value> operator()(const Attention& op) const {
    return AttentionDecomposer(builder, op, node.operands).Build();
  }
  std::vector<Value> operator()(const VarlenAttention& op) const {
    return DecomposeVarlen(builder, op, node.operands);
  }
  std::vector<Value> operator()(const LinearAttention& op) const {
    return DecomposeLinear(builder, op, node.operands);
  }
  std::vector<Value> operator()(const Dequantize& op) const {
    return {DecomposeDequantize(builder, op, node.operands)};
  }
  std::vector<Value> operator()(const Fused&) const {
    return builder.Inline(node.regions[0], node.operands, inner);
  }
  template <class Primitive>
    requires(!FastOp<Primitive>)
  std::vector<Value> operator()(const Primitive&) const {
    return builder.AddNode(node);
  }
};

}  // namespace

std::vector<Value> Decompose(Builder& builder, const Node& node,
                             const Builder::Rewriter& inner) {
  if (!builder.status().ok()) return std::vector<Value>(1);
  return std::visit(Decomposition{builder, node, inner}, node.op);
}

}  // namespace graft
