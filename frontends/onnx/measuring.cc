// Sizes that come from tensor data.
#include <algorithm>

#include "graft/frontends/onnx/node_context.h"

namespace graft::onnx {
namespace {

// Of the arithmetic between data and a size that is followed symbolically.
constexpr int kMaxDepth = 32;

// Measures the numbers that a value is computed from, not the value, so that
// x[i : i + n] is known to have n entries.
class Measurer {
 public:
  explicit Measurer(NodeContext& c) : c_(c), b_(c.builder()) {}

  // Makes a small tensor of integers known.
  void Learn(Value value, Signs sign, int depth = 0) {
    if (b_.Known(value) != nullptr || !b_.status().ok()) return;
    if (const Node node = b_.region().node(value);
        depth < kMaxDepth && IsFollowed(node)) {
      const bool moves =
          !node.Is<Elementwise>() || node.Is(Fn::kSelect) || node.Is(Fn::kEq);
      for (const Value operand : node.operands)
        Learn(operand, moves ? sign : Signs::kAny, depth + 1);
      if (b_.Reevaluate(value)) return;
    }
    if (c_.dtype(value) != DType::kBool) MeasureElements(value, sign);
  }

  bool IsSmall(Value value) const {
    const std::optional<Extents> shape = ConstantExtents(c_.shape(value));
    return shape && Product(*shape) <= kMaxKnownElements &&
           IsInteger(c_.dtype(value));
  }

 private:
  bool IsFollowed(const Node& node) const {
    // Exporters turn the -1s of an Expand's shape into 1s so.
    if (node.Is(Fn::kSelect)) {
      const Node& condition = b_.region().node(node.operands[0]);
      return b_.Known(node.operands[1]) != nullptr && condition.Is(Fn::kEq) &&
             IsFollowed(condition);
    }
    if (!std::ranges::all_of(node.operands,
                             [&](Value operand) { return IsSmall(operand); }))
      return false;
    // One entry of data is measured alone, since the others may be any number.
    if (node.Is<Slice>())
      return b_.region().node(node.operands[0]).Is<Concat>();
    if (node.Is<Cast>())
      return c_.dtype(node.operands[0]) != DType::kI64 ||
             node.types[0].dtype == DType::kI32;
    return node.IsLayout() || node.Is<Concat>() || node.Is(Fn::kAdd) ||
           node.Is(Fn::kSub) || node.Is(Fn::kMul) || node.Is(Fn::kNeg) ||
           node.Is(Fn::kEq);
  }

  bool IsNeverNegative(Value value, int depth = 0) const {
    if (c_.dtype(value) == DType::kBool) return true;
    if (const KnownTensor* known = b_.Known(value)) {
      return std::ranges::all_of(known->elements, [&](const KnownElement& x) {
        return x.real >= 0 &&
               ProveLessEqual(0, x.integer, c_.solver().ranges());
      });
    }
    const Node& node = b_.region().node(value);
    const auto* reduce = node.As<Reduce>();
    if (node.Is<TopK>() || node.Is<Iota>() ||
        (reduce != nullptr && reduce->kind == Reduction::kArgMax))
      return true;
    const auto holds = [&](Value operand) {
      return depth < kMaxRank && IsNeverNegative(operand, depth + 1);
    };
    if (node.Is(Fn::kMax)) return std::ranges::any_of(node.operands, holds);
    return (node.IsLayout() || node.Is<Cast>() || node.Is<CumSum>() ||
            reduce != nullptr) &&
           holds(node.operands[0]);
  }

  Dim Bound(Value number, const Dim& size) {
    b_.Add(graft::Measure{size}, {number});
    return size;
  }

  void MeasureElements(Value value, Signs sign) {
    const Node source = b_.region().node(value);
    if (source.Is<Parameter>()) c_.solver().NoteMeasured(source.name, sign);
    const std::string stem = source.name.empty() ? "size" : source.name;
    const bool is_signed = sign == Signs::kAny && !IsNeverNegative(value);
    KnownTensor known{c_.dtype(value),
                      ConstantExtents(c_.shape(value)).value_or(Extents{})};
    const int64_t count = Product(known.shape);
    const Value all = b_.ReshapeTo(b_.CastTo(value, DType::kI64), {count});
    for (int64_t i = 0; i < count; ++i) {
      const Value number = c_.Entry(all, 0, i);
      const Dim size = c_.solver().Fresh(stem);
      const Dim deficit = is_signed ? c_.solver().FreshDeficit(stem) : 0;
      known.elements.push_back(
          {deficit == 0
               ? Bound(number, size)
               : Bound(b_.Apply(Fn::kMax, number, 0), size) -
                     Bound(b_.Apply(Fn::kMax, b_.Apply(Fn::kNeg, {number}), 0),
                           deficit)});
    }
    b_.Assume(value, std::move(known));
  }

  NodeContext& c_;
  FoldingBuilder& b_;
};

}  // namespace

absl::StatusOr<std::vector<Dim>> NodeContext::SizesOf(Value value, Signs sign) {
  GRAFT_RETURN_IF_ERROR(builder_.status());
  Measurer measurer(*this);
  if (!value.valid() || !measurer.IsSmall(value)) {
    return Unimplemented("is {}, not a constant number of integers up to {}",
                         value.valid() ? type(value).ToString() : "missing",
                         kMaxKnownElements);
  }
  measurer.Learn(value, sign);
  GRAFT_RETURN_IF_ERROR(builder_.status());
  std::vector<Dim> sizes;
  for (const KnownElement& element : builder_.Known(value)->elements)
    sizes.push_back(solver_.Unclamped(element.integer));
  return sizes;
}

absl::StatusOr<std::vector<Dim>> NodeContext::Sizes(size_t input, Signs sign) {
  return In(fmt::format("input {}", input), SizesOf(this->input(input), sign));
}

absl::StatusOr<Dim> NodeContext::Measure(Value count, Signs sign) {
  if (std::optional<Dim> size = AsSize(count)) return *std::move(size);
  GRAFT_RETURN_IF_ERROR(builder_.status());
  if (!count.valid() || ElementCount(shape(count)) != 1)
    return InvalidArgument("is not one number");
  if (!IsInteger(dtype(count))) count = builder_.CastTo(count, DType::kI64);
  GRAFT_ASSIGN_OR_RETURN(const Shape sizes, SizesOf(count, sign));
  return sizes[0];
}

absl::StatusOr<Dim> NodeContext::OneSize(size_t input, Signs sign) {
  return In(fmt::format("input {}", input), Measure(this->input(input), sign));
}

}  // namespace graft::onnx
