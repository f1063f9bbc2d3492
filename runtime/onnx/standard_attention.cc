#include "graft/runtime/onnx/standard_attention.h"

#include <algorithm>
#include <cmath>

#include "graft/frontends/onnx/editing/node_writer.h"
#include "graft/ir/support/status.h"
#include "graft/runtime/onnx/score_parts.h"

namespace graft::onnx {
namespace {

constexpr double kHidden = ScoreParts::kHidden;
// ONNX Runtime takes a type's lowest number for -inf, and gives zeros for a row
// of them. A graph gives the mean of the values. So no mask goes below these,
constexpr double kLowF16 = -65472;
constexpr double kLowF32 = -3e38;
// or it is multiplied by the last f32 before 1.
constexpr double kAlmostOne = 1 - 0x1p-24;

enum Axis : uint8_t { kBatch, kHeads, kTokens, kKeys };

class AttentionSpeller {
 public:
  AttentionSpeller(FoldingBuilder& builder, const Node& node,
                   const GraphFacts& facts)
      : b_(builder),
        op_(*node.As<Attention>()),
        operands_(node.operands),
        facts_(facts),
        query_(operands_[0]),
        key_(operands_[1]),
        value_(operands_[2]),
        shape_(builder.type(query_).shape),
        dtype_(builder.type(query_).dtype),
        wide_(AtLeastF32(dtype_)) {}

  absl::StatusOr<Value> Run() {
    if (!IsCausalAttribute()) GRAFT_RETURN_IF_ERROR(SplitScores());
    if (op_.scale <= 0) MultiplyQuery(b_.Scalar(wide_, op_.scale));
    if (op_.head_order == HeadOrder::kTiled) {
      key_ = Tiled(key_);
      value_ = Tiled(value_);
    }
    if (op_.averages_empty_rows() && MayHideRow()) AverageEmptyRows();
    if (const Value* sinks = op_.Find(AttentionInput::kSinks, operands_))
      AddSinks(*sinks);
    for (const Axis axis : {kBatch, kTokens, kKeys}) AvoidEmpty(axis);
    if (highest_fill_ != kHidden) {
      const double bound = std::max(highest_fill_, LowOf(dtype_)) / 2;
      MultiplyQuery(b_.Apply(Fn::kGt, RowMaxima(), bound));
    }
    Value output = Call();
    for (const Axis axis : {kBatch, kTokens})
      output = b_.Add(Slice{.axis = axis, .length = shape_[axis]}, {output});
    GRAFT_RETURN_IF_ERROR(b_.status());
    return output;
  }

 private:
  static double LowOf(DType dtype) {
    return dtype == DType::kF16 ? kLowF16 : kLowF32;
  }

  Dim Extent(Value x, int axis) const { return b_.type(x).shape[axis]; }
  Dim FirstPosition() const {
    return Extent(operands_[1], kTokens) - shape_[kTokens] + op_.offset;
  }

  // ONNX's first query is at the first key. Beside a mask the flag would cost a
  // copy of that in each layer.
  bool IsCausalAttribute() const {
    return op_.causal && op_.window == 0 && op_.inputs.empty() &&
           op_.program.empty() && FirstPosition() == 0;
  }

  bool MayHideRow() const {
    if (!mask_.valid()) return false;
    const auto may_hide = [&](AttentionInput input) {
      return input != AttentionInput::kAlibi &&
             (input != AttentionInput::kMask || op_.mask_fill == kHidden);
    };
    const bool sees_itself =
        ProveLessEqual(0, FirstPosition(), facts_.ranges) &&
        ProveLessEqual(op_.offset, 0, facts_.ranges);
    return !op_.program.empty() || std::ranges::any_of(op_.inputs, may_hide) ||
           ((op_.causal || op_.window > 0) && !sees_itself);
  }

  Value Times(Value x, Value factor) {
    const DType dtype = b_.type(factor).dtype == DType::kBool ? dtype_ : wide_;
    return b_.CastTo(
        b_.Apply(Fn::kMul, {b_.CastTo(x, dtype), b_.CastTo(factor, dtype)}),
        dtype_);
  }
  void MultiplyQuery(Value factor) { query_ = Times(query_, factor); }
  // The mask does not depend on the layer, so all share these.
  Value RowMaxima() { return b_.Add(Reduce{Reduction::kMax, kKeys}, {mask_}); }

  absl::Status SplitScores() {
    Attention bare = op_;
    bare.scale = 1;
    bare.softcap = 0;
    GRAFT_ASSIGN_OR_RETURN(
        const ScoreParts parts,
        TakeScoresApart(b_, bare, operands_, facts_.moderate));
    if (parts.factor.valid()) {
      if (op_.softcap > 0)
        return Unimplemented(
            "Attention cannot scale its scores after the softcap");
      MultiplyQuery(parts.factor);
    }
    if (parts.kept_keys.valid())
      key_ = Times(key_, b_.Permute(parts.kept_keys, {0, 1, 3, 2}));
    highest_fill_ = parts.highest_fill;
    if (!parts.mask.valid()) return absl::OkStatus();
    mask_ = AsRank4(b_, parts.mask);
    Shape shape = b_.type(mask_).shape;
    shape[kKeys] = Extent(key_, kTokens);
    mask_ = b_.Add(Broadcast{shape}, {mask_});
    return absl::OkStatus();
  }

  Value Tiled(Value x) {
    const Shape shape = b_.type(x).shape;
    const Dim copies = FloorDiv(shape_[kHeads], shape[kHeads]);
    x = b_.ReshapeTo(x, {shape[0], 1, shape[1], shape[2], shape[3]});
    x = b_.Add(Broadcast{{shape[0], copies, shape[1], shape[2], shape[3]}},
               {x});
    return b_.ReshapeTo(x, {shape[0], shape_[kHeads], shape[2], shape[3]});
  }

  // It raises the two sides of a select, which are smaller than its result.
  Value Raised(Value mask) {
    const Node node = b_.region().node(mask);
    if (!node.Is(Fn::kSelect)) return b_.Apply(Fn::kMax, mask, kLowF32);
    return b_.Apply(Fn::kSelect, {node.operands[0], Raised(node.operands[1]),
                                  Raised(node.operands[2])});
  }

  // Such an op stands for a graph whose -inf were all one absorbing fill.
  void AverageEmptyRows() {
    const Value hidden = mask_;
    mask_ = Raised(mask_);
    if (IsHalf(dtype_)) highest_fill_ = std::max(highest_fill_, kLowF32);
    const Value* length = op_.Find(AttentionInput::kKeyLength, operands_);
    if (length == nullptr) return;
    const Value live =
        b_.ReshapeTo(b_.CastTo(*length, DType::kI64),
                     {ElementCount(b_.type(*length).shape), 1, 1, 1});
    const Value is_live =
        b_.Apply(Fn::kLt, {b_.Add(Iota{Extent(key_, kTokens)}), live});
    mask_ = b_.Apply(Fn::kSelect, {is_live, mask_, hidden});
  }

  Value Padded(Value x, int axis, const Dim& count, Value with = {}) {
    Shape shape = b_.type(x).shape;
    shape[axis] = count;
    if (!with.valid()) with = b_.Scalar(b_.type(x).dtype, 0);
    return b_.Add(Concat{axis}, {x, b_.Add(Broadcast{shape}, {with})});
  }

  // A sink is one more key, whose value is zero.
  void AddSinks(Value sinks) {
    if (!mask_.valid()) mask_ = AsRank4(b_, b_.Scalar(wide_, 0));
    const Shape shape = {Extent(mask_, kBatch), shape_[kHeads],
                         Extent(mask_, kTokens), Extent(key_, kTokens)};
    mask_ =
        Padded(b_.Add(Broadcast{shape}, {mask_}), kKeys, 1,
               b_.ReshapeTo(b_.CastTo(sinks, wide_), {shape_[kHeads], 1, 1}));
    key_ = Padded(key_, kTokens, 1);
    value_ = Padded(value_, kTokens, 1);
  }

  // ONNX Runtime refuses an empty axis, which a size from data may give for any
  // input. It then gets an entry of zeros.
  void AvoidEmpty(Axis axis) {
    const Dim extent = axis == kKeys ? Extent(key_, kTokens) : shape_[axis];
    const Dim count = Max(1 - extent, 0).Simplify(facts_.ranges);
    if (std::ranges::none_of(count.Symbols(), [&](const std::string& name) {
          return facts_.from_data.contains(name);
        }))
      return;
    if (mask_.valid() && Extent(mask_, axis) == extent)
      mask_ = Padded(mask_, axis, count);
    if (axis != kKeys) query_ = Padded(query_, axis, count);
    if (axis == kTokens) return;
    key_ = Padded(key_, std::min(axis, kTokens), count);
    value_ = Padded(value_, std::min(axis, kTokens), count);
  }

  // ONNX Runtime needs a row for each query, also of a mask that has only one
  // at run time.
  Value FinalMask() {
    const Value column =
        b_.Add(Broadcast{{Extent(query_, kTokens), 1}},
               {b_.Scalar(dtype_, dtype_ == DType::kF32 ? kAlmostOne : 1)});
    Value mask = mask_;
    if (IsHalf(dtype_)) {
      mask = b_.Apply(Fn::kSelect, {b_.Apply(Fn::kEq, mask, kHidden), mask,
                                    b_.Apply(Fn::kMax, mask, LowOf(dtype_))});
    }
    return b_.Apply(Fn::kMul, {b_.CastTo(mask, dtype_), column});
  }

  bool HasTokensFirst(Value x) const {
    const auto* transpose = b_.region().node(x).As<Transpose>();
    return transpose != nullptr && transpose->order == Extents{0, 2, 1, 3} &&
           Extent(x, kHeads).is_constant() && Extent(x, 3).is_constant();
  }

  // Attention gives zeros for a row that sees no key.
  Value WithNanRows(Value output, const Extents& order) {
    if (op_.empty_row != EmptyRow::kNan || !MayHideRow()) return output;
    const Value rows =
        b_.Apply(Fn::kSelect, {b_.Apply(Fn::kEq, RowMaxima(), kHidden),
                               b_.Scalar(dtype_, NAN), b_.Scalar(dtype_, 0)});
    return b_.Apply(Fn::kAdd, {output, b_.Permute(rows, order)});
  }

  // ONNX infers a width of 0 for the output where it does not know the values'.
  Value WithStatedWidth(Value x) {
    const Value shape = b_.Add(Constant{
        Tensor::FromInts(DType::kI64, {3}, {0, 0, Extent(x, 2).offset()})});
    return b_.Add(AsOpaque("Reshape", {}, b_.type(x)), {x, shape});
  }

  // With the heads merged if that spares the transposes.
  Value Call() {
    std::vector<Value> inputs = {query_, key_, value_};
    std::vector attributes = {
        FloatAttribute("scale", op_.scale > 0 ? op_.scale : 1)};
    if (op_.softcap > 0)
      attributes.push_back(FloatAttribute("softcap", op_.softcap));
    if (IsCausalAttribute()) attributes.push_back(IntAttribute("is_causal", 1));
    Shape shape = b_.type(query_).shape;
    shape[3] = Extent(value_, 3);
    Shape given = shape;
    Extents order = {0, 1, 2, 3};
    if (std::ranges::all_of(inputs,
                            [&](Value x) { return HasTokensFirst(x); })) {
      attributes.push_back(IntAttribute("q_num_heads", shape[kHeads].offset()));
      attributes.push_back(
          IntAttribute("kv_num_heads", Extent(key_, kHeads).offset()));
      order = {0, 2, 1, 3};
      for (Value& x : inputs) {
        const Shape merged = {Extent(x, kBatch), Extent(x, kTokens),
                              Extent(x, kHeads) * Extent(x, 3)};
        x = b_.ReshapeTo(b_.Permute(x, order), merged);
      }
      inputs[2] = WithStatedWidth(inputs[2]);
      std::swap(shape[kHeads], shape[kTokens]);
      given = {shape[0], shape[1], shape[2] * shape[3]};
    }
    if (mask_.valid()) inputs.push_back(FinalMask());
    const Value output =
        b_.Add(AsOpaque("Attention", attributes, {dtype_, given}), inputs);
    return b_.Permute(WithNanRows(b_.ReshapeTo(output, shape), order), order);
  }

  FoldingBuilder& b_;
  const Attention& op_;
  const std::vector<Value>& operands_;
  const GraphFacts& facts_;
  Value query_;
  Value key_;
  Value value_;
  Value mask_;   // In the wide type, with an entry for each key.
  Shape shape_;  // Of the op's query.
  DType dtype_;
  DType wide_;
  double highest_fill_ = kHidden;
};

}  // namespace

absl::StatusOr<Value> AsStandardAttention(FoldingBuilder& builder,
                                          const Node& node,
                                          const GraphFacts& facts) {
  GRAFT_RETURN_IF_ERROR(builder.status());
  const auto* op = node.As<Attention>();
  if (op == nullptr)
    return Unimplemented("Attention computes a softmax, not linear attention");
  if (op->log_sum_exp)
    return Unimplemented(
        "it needs the sums of its weights, which Attention does not give");
  if (op->latent ||
      op->Find(AttentionInput::kKeyList, node.operands) != nullptr)
    return Unimplemented("Attention takes no latent keys and no key list");
  return AttentionSpeller(builder, node, facts).Run();
}

}  // namespace graft::onnx
