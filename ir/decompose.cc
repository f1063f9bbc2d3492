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
        kv_heads_(builder.type(operands[1]).shape[1]),
        dtype_(query_.dtype == DType::kF64 ? DType::kF64 : DType::kF32) {}

  Value Build() {
    const Value length = LiveLength();
    const Value key = b_.Add(Iota{keys_});
    Value values = b_.CastTo(operands_[2], dtype_);
    Value scores = PerHeadProduct(
        b_.CastTo(operands_[0], dtype_),
        b_.Permute(b_.CastTo(operands_[1], dtype_), {0, 1, 3, 2}));
    scores = Modify(scores, key, length);
    const Value live = b_.Apply(Fn::kLt, {key, length});
    if (Input(AttentionInput::kKeyLength) != nullptr) {
      scores = Where(live, scores, -kInfinity);
      values = Where(b_.Apply(Fn::kLt, {b_.ReshapeTo(key, {keys_, 1}), length}),
                     values, 0);
    }
    return b_.CastTo(PerHeadProduct(Weights(scores, live, length), values),
                     query_.dtype);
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

  // [batch, heads, m, k] times [batch, kv_heads, k, n].
  Value PerHeadProduct(Value left, Value right) {
    const Shape l = b_.type(left).shape;
    const Shape r = b_.type(right).shape;
    if (!b_.status().ok()) return {};
    const Dim group = FloorDiv(l[1], kv_heads_);
    const bool grouped = op_.head_order == HeadOrder::kGrouped;
    left = b_.ReshapeTo(left, {l[0], grouped ? kv_heads_ : group,
                               grouped ? group : kv_heads_, l[2], l[3]});
    right = b_.ReshapeTo(right, {r[0], grouped ? kv_heads_ : 1,
                                 grouped ? 1 : kv_heads_, r[2], r[3]});
    return b_.ReshapeTo(b_.Add(MatMul{}, {left, right}),
                        {l[0], l[1], l[2], r[3]});
  }

  Value Modify(Value scores, Value key, Value length) {
    const Dim& queries = query_.shape[2];
    const Value first =
        b_.Apply(Fn::kAdd, {length, b_.Add(Size{op_.offset - queries})});
    const Value position = b_.Apply(
        Fn::kAdd, {first, b_.ReshapeTo(b_.Add(Iota{queries}), {queries, 1})});
    const Value ahead = b_.Apply(Fn::kSub, {key, position});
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
    if (op_.causal)
      scores = Where(b_.Apply(Fn::kLe, ahead, 0), scores, -kInfinity);
    if (op_.window > 0) {
      scores = Where(b_.Apply(Fn::kGt, {ahead, b_.Add(Size{-op_.window})}),
                     scores, -kInfinity);
    }
    return scores;
  }

  Value Weights(Value scores, Value live, Value length) {
    const Value* sinks = Input(AttentionInput::kSinks);
    if (sinks != nullptr) {
      const Shape column = {query_.shape[0], query_.shape[1], query_.shape[2],
                            1};
      scores = b_.Add(Concat{3},
                      {scores, b_.Add(Broadcast{column}, {PerHead(*sinks)})});
    }
    Value weights = b_.Add(Softmax{3}, {scores});
    if (sinks != nullptr)
      weights = b_.Add(Slice{.axis = 3, .length = keys_}, {weights});
    if (op_.empty_row == EmptyRow::kNan) return weights;
    if (op_.empty_row == EmptyRow::kGuarded) {
      return b_.Apply(Fn::kSelect, {b_.Apply(Fn::kIsNan, {weights}),
                                    b_.Scalar(dtype_, 0), weights});
    }
    const Value empty = b_.Apply(
        Fn::kEq, b_.Add(Reduce{Reduction::kMax, 3}, {scores}), -kInfinity);
    Value instead = b_.Scalar(dtype_, 0);
    if (op_.empty_row == EmptyRow::kMean) {
      instead = Where(
          live,
          b_.Apply(Fn::kDiv, {b_.Scalar(dtype_, 1), b_.CastTo(length, dtype_)}),
          0);
    }
    return b_.Apply(Fn::kSelect, {empty, instead, weights});
  }

  Builder& b_;
  const Attention& op_;
  std::span<const Value> operands_;
  Type query_;
  Dim keys_;
  Dim kv_heads_;
  DType dtype_;
};

}  // namespace

Value DecomposeAttention(Builder& builder, const Attention& op,
                         std::span<const Value> operands) {
  if (!builder.status().ok()) return {};
  return AttentionDecomposer(builder, op, operands).Build();
}

}  // namespace graft
