#include "graft/runtime/onnx/score_parts.h"

#include <algorithm>

#include "graft/ir/decompose.h"
#include "graft/ir/support/status.h"

namespace graft::onnx {
namespace {

// A fill up to this one swallows any score that is added to it in f32.
constexpr double kAbsorbing = -1e30;
// One up to this has no weight beside a kept score,
constexpr double kWeightless = -1e4;
// and one up to this none beside a bias that leaves anything of a score.
constexpr double kBelowAnyBias = -1e9;
constexpr double kLowestF16 = -65504;
constexpr double kModerate = 100;
constexpr int kDeepestBias = 16;

bool IsModerateWithin(const Region& region, Value value,
                      const std::set<Value>& known, int depth) {
  const Node& node = region.node(value);
  if (node.Is<MatMul>() || known.contains(value)) return true;
  if (const auto* constant = node.As<Constant>()) {
    const Magnitudes magnitudes = constant->value.Measure();
    return magnitudes.all_finite && magnitudes.largest_finite <= kModerate;
  }
  const bool moves =
      node.IsLayout() || node.Is<Gather>() || node.Is<Cast>() ||
      (node.Is(Fn::kDiv) && region.node(node.operands[1]).Is<Constant>());
  if (depth == 0 ||
      !(moves || node.Is<Concat>() || node.Is(Fn::kAdd) || node.Is(Fn::kMul)))
    return false;
  return std::all_of(node.operands.begin(),
                     moves ? node.operands.begin() + 1 : node.operands.end(),
                     [&](Value operand) {
                       return IsModerateWithin(region, operand, known,
                                               depth - 1);
                     });
}

class ScoreSplitter {
 public:
  ScoreSplitter(FoldingBuilder& builder, Value products, DType query,
                const std::set<Value>& moderate)
      : b_(builder),
        dtype_(builder.type(products).dtype),
        query_(query),
        moderate_(moderate) {
    parts_[products] = ScoreParts{};
  }

  absl::StatusOr<ScoreParts> Run(Value scores) {
    const std::optional<ScoreParts> parts = Split(scores);
    GRAFT_RETURN_IF_ERROR(b_.status());
    if (!parts) return Unimplemented("its scores do not depend on its keys");
    const double limit = !parts->biased          ? kWeightless
                         : query_ == DType::kF16 ? kLowestF16
                                                 : kBelowAnyBias;
    if (parts->highest_fill > limit) {
      return Unimplemented(
          "Attention can only add to a score, and a fill of {} is too high to "
          "be said so",
          parts->highest_fill);
    }
    return *parts;
  }

 private:
  ScoreParts Refuse(const Node& node) {
    b_.Fail(Unimplemented("Attention cannot apply this {} to its scores",
                          node.Is<Elementwise>()
                              ? Name(node.As<Elementwise>()->fn)
                              : OpName(node.op)));
    return {};
  }

  std::optional<double> Number(Value value) const {
    const KnownTensor* known = b_.Known(value);
    return known != nullptr && known->elements.size() == 1 &&
                   IsFloat(known->dtype)
               ? std::optional(known->elements[0].real)
               : std::nullopt;
  }

  Value MaskOf(const ScoreParts& parts) {
    return parts.mask.valid() ? parts.mask : b_.Scalar(dtype_, 0);
  }

  // `key - position <= c` as `key <= position + c`, which spares a tensor of
  // integers for each query and key.
  Value Condition(Value condition) {
    const Node node = b_.region().node(condition);
    if (node.Is(Fn::kOr))
      return b_.Apply(
          Fn::kOr, {Condition(node.operands[0]), Condition(node.operands[1])});
    if (!node.Is(Fn::kLe) && !node.Is(Fn::kGt)) return condition;
    const Node left = b_.region().node(node.operands[0]);
    if (!left.Is(Fn::kSub) || !b_.region().node(left.operands[0]).Is<Iota>())
      return condition;
    return b_.Add(node.op,
                  {left.operands[0],
                   b_.Apply(Fn::kAdd, {left.operands[1], node.operands[1]})});
  }

  // Masks with one fill are joined first, which is cheaper.
  Value Where(Value kept, Value mask, Value fill) {
    const Node inner = b_.region().node(mask);
    if (!inner.Is(Fn::kSelect) || inner.operands[2] != fill)
      return b_.Apply(Fn::kSelect, {kept, mask, fill});
    return Where(b_.Apply(Fn::kAnd, {inner.operands[0], kept}),
                 inner.operands[1], fill);
  }

  ScoreParts Fill(ScoreParts parts, Value kept, double fill) {
    kept = AsRank4(b_, kept);
    parts.mask = Where(kept, MaskOf(parts), b_.Scalar(dtype_, fill));
    if (fill == ScoreParts::kHidden || (fill <= kAbsorbing && !IsHalf(query_)))
      return parts;
    const Shape& shape = b_.type(kept).shape;
    if (shape[1] != 1 || shape[2] != 1) {
      parts.highest_fill = std::max(parts.highest_fill, fill);
      return parts;
    }
    parts.kept_keys = parts.kept_keys.valid()
                          ? b_.Apply(Fn::kAnd, {parts.kept_keys, kept})
                          : kept;
    parts.biased = parts.biased || fill > kWeightless;
    return parts;
  }

  ScoreParts Select(const Node& node, const std::optional<ScoreParts>& then,
                    const std::optional<ScoreParts>& otherwise) {
    const Value condition = Condition(node.operands[0]);
    if (then && otherwise) {
      if (then->factor != otherwise->factor ||
          then->kept_keys != otherwise->kept_keys)
        return Refuse(node);
      return {
          then->factor,
          b_.Apply(Fn::kSelect, {condition, MaskOf(*then), MaskOf(*otherwise)}),
          then->kept_keys,
          std::max(then->highest_fill, otherwise->highest_fill),
          then->biased || otherwise->biased};
    }
    const std::optional<double> fill = Number(node.operands[then ? 2 : 1]);
    if (!fill || std::isnan(*fill)) return Refuse(node);
    return then ? Fill(*then, condition, *fill)
                : Fill(*otherwise, b_.Apply(Fn::kNot, {condition}), *fill);
  }

  ScoreParts Scale(const Node& node, ScoreParts parts, Value by) {
    if (Number(by) == 1.0) return parts;
    const Shape& shape = b_.type(by).shape;
    // A fill would not stay what it is.
    if ((!shape.empty() && shape.back() != 1) || filled_) return Refuse(node);
    parts.factor = b_.Add(
        node.op,
        {parts.factor.valid() ? parts.factor : b_.Scalar(dtype_, 1), by});
    if (parts.mask.valid()) parts.mask = b_.Add(node.op, {parts.mask, by});
    return parts;
  }

  // `parts` are those of the operand on that side.
  ScoreParts Binary(const Node& node, ScoreParts parts, int side) {
    const Value other = node.operands[1 - side];
    if (node.Is(Fn::kMul) || (node.Is(Fn::kDiv) && side == 0))
      return Scale(node, parts, other);
    if (node.Is(Fn::kMax) && Number(other).value_or(0) <= kAbsorbing &&
        !IsHalf(query_)) {
      filled_ = true;
    } else if (node.Is(Fn::kAdd) || (node.Is(Fn::kSub) && side == 0)) {
      parts.biased = parts.biased || !IsModerate(b_.region(), other, moderate_);
    } else {
      return Refuse(node);
    }
    parts.mask = node.Is(Fn::kAdd) && !parts.mask.valid()
                     ? other
                     : b_.Add(node.op, {MaskOf(parts), other});
    return parts;
  }

  // Empty for a value that does not depend on the products.
  std::optional<ScoreParts> Split(Value value) {
    if (!b_.status().ok()) return std::nullopt;
    if (const auto found = parts_.find(value); found != parts_.end())
      return found->second;
    const Node node = b_.region().node(value);
    std::vector<std::optional<ScoreParts>> of;
    of.reserve(node.operands.size());
    for (const Value operand : node.operands) of.push_back(Split(operand));
    const auto count = std::ranges::count_if(
        of, [](const auto& parts) { return parts.has_value(); });
    if (count == 0) return parts_[value] = std::nullopt;
    if (node.Is<Broadcast>()) return parts_[value] = of[0];
    if (node.Is(Fn::kSelect) && !of[0]) {
      filled_ = true;
      return parts_[value] = Select(node, of[1], of[2]);
    }
    if (!node.Is<Elementwise>() || of.size() != 2 || count != 1)
      return Refuse(node);
    const int side = of[0] ? 0 : 1;
    return parts_[value] = Binary(node, of[side].value_or(ScoreParts{}), side);
  }

  FoldingBuilder& b_;
  DType dtype_;
  DType query_;
  const std::set<Value>& moderate_;
  bool filled_ = false;
  std::map<Value, std::optional<ScoreParts>> parts_;
};

}  // namespace

bool IsModerate(const Region& region, Value value,
                const std::set<Value>& known) {
  return IsModerateWithin(region, value, known, kDeepestBias);
}

Value AsRank4(Builder& builder, Value value) {
  Shape shape = builder.type(value).shape;
  shape.insert(shape.begin(), 4 - shape.size(), 1);
  return builder.ReshapeTo(value, shape);
}

// The decomposition says what each attribute means. Equal nodes are one in this
// builder, so it gives the very products that the scores start from.
absl::StatusOr<ScoreParts> TakeScoresApart(FoldingBuilder& builder,
                                           const Attention& op,
                                           std::span<const Value> operands,
                                           const std::set<Value>& moderate) {
  const Value products = AttentionScores(builder, {.head_order = op.head_order},
                                         operands.first(3));
  const Value scores = AttentionScores(builder, op, operands);
  GRAFT_RETURN_IF_ERROR(builder.status());
  return ScoreSplitter(builder, products, builder.type(operands[0]).dtype,
                       moderate)
      .Run(scores);
}

}  // namespace graft::onnx
