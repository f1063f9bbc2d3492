#include "graft/ir/known_values.h"

#include "graft/ir/scalar_math.h"
#include "graft/ir/storage.h"

namespace graft {
namespace {

using Element = std::optional<KnownElement>;

// The element at `index`, which broadcasts against the tensor.
const KnownElement& At(const KnownTensor& tensor,
                       std::span<const int64_t> index) {
  index = index.last(tensor.shape.size());
  int64_t flat = 0;
  for (size_t axis = 0; axis < index.size(); ++axis) {
    flat =
        flat * tensor.shape[axis] + (tensor.shape[axis] == 1 ? 0 : index[axis]);
  }
  return tensor.elements[flat];
}

template <class T>
T Compute(Fn fn, T a, T b) {
  T result = 0;
  VisitScalarFunction<T>(fn,
                         [&](auto function) { result = function(a, b, T{}); });
  return result;
}

// Gives one element of one node's result.
class Evaluator {
 public:
  Evaluator(std::span<const KnownTensor* const> operands,
            const SymbolRanges& ranges, DType dtype)
      : operands_(operands), ranges_(ranges), dtype_(dtype) {}

  Element Get(const Constant& op, const Extents&, int64_t flat) const {
    return IsFloat(dtype_) ? KnownElement{.real = op.value.GetDouble(flat)}
                           : Number(op.value.GetInt(flat));
  }
  Element Get(const Size& op, const Extents&, int64_t) const {
    return Integer(op.value);
  }
  Element Get(const Iota&, const Extents&, int64_t flat) const {
    return Integer(flat);
  }
  Element Get(const Reshape&, const Extents&, int64_t flat) const {
    return operands_[0]->elements[flat];
  }
  Element Get(const Broadcast&, const Extents& index, int64_t) const {
    return At(*operands_[0], index);
  }

  Element Get(const Transpose& op, const Extents& index, int64_t) const {
    Extents source(index.size());
    for (size_t axis = 0; axis < index.size(); ++axis)
      source[op.order[axis]] = index[axis];
    return At(*operands_[0], source);
  }

  Element Get(const Slice& op, Extents index, int64_t) const {
    if (!op.start.is_constant()) return std::nullopt;
    index[op.axis] = op.start.offset() + index[op.axis] * op.step;
    return At(*operands_[0], index);
  }

  Element Get(const Concat& op, Extents index, int64_t) const {
    size_t part = 0;
    while (index[op.axis] >= operands_[part]->shape[op.axis])
      index[op.axis] -= operands_[part++]->shape[op.axis];
    return At(*operands_[part], index);
  }

  Element Get(const Gather& op, const Extents& index, int64_t) const {
    const KnownTensor& data = *operands_[0];
    const size_t trailing =
        data.shape.size() - op.axis - (operands_.size() - 1);
    Extents source(index.begin(), index.begin() + op.axis);
    for (const KnownTensor* indices : operands_.subspan(1)) {
      const Dim& position =
          At(*indices, std::span(index).first(index.size() - trailing)).integer;
      const int64_t extent = data.shape[source.size()];
      if (!position.is_constant() ||
          !Range{op.wrap ? -extent : 0, extent - 1}.Contains(
              position.offset())) {
        return std::nullopt;
      }
      source.push_back((position.offset() + extent) % extent);
    }
    source.insert(source.end(), index.end() - static_cast<ptrdiff_t>(trailing),
                  index.end());
    return At(data, source);
  }

  Element Get(const Scatter& op, Extents index, int64_t) const {
    if (op.kind != ScatterKind::kReplace) return std::nullopt;
    const int64_t own = index[op.axis];
    const int64_t extent = operands_[0]->shape[op.axis];
    KnownElement result = At(*operands_[0], index);
    for (int64_t i = 0; i < operands_[1]->shape[op.axis]; ++i) {
      index[op.axis] = i;
      const Dim& position = At(*operands_[1], index).integer;
      if (!position.is_constant() ||
          !Range{-extent, extent - 1}.Contains(position.offset()))
        return std::nullopt;
      if ((position.offset() + extent) % extent == own)
        result = At(*operands_[2], index);
    }
    return result;
  }

  Element Get(const Cast&, const Extents&, int64_t flat) const {
    const KnownElement& x = operands_[0]->elements[flat];
    if (IsFloat(operands_[0]->dtype)) return Number(x.real);
    if (x.integer.is_constant()) return Number(x.integer.offset());
    if (dtype_ == DType::kBool) return Compare(Fn::kNe, x.integer, 0);
    return IsInteger(dtype_) ? Integer(x.integer) : std::nullopt;
  }

  Element Get(const Elementwise& op, const Extents& index, int64_t) const {
    const KnownElement& a = At(*operands_[0], index);
    const KnownElement& b = At(*operands_.back(), index);
    if (op.fn == Fn::kSelect) {
      const KnownElement& then = At(*operands_[1], index);
      if (a.integer.is_constant()) return a.integer == 0 ? b : then;
      if (IsFloat(dtype_)) return std::nullopt;
      return Integer(b.integer + a.integer * (then.integer - b.integer));
    }
    const DType dtype = operands_[0]->dtype;
    if (dtype == DType::kF64) return Number(Compute(op.fn, a.real, b.real));
    if (IsFloat(dtype))
      return Number(Compute(op.fn, static_cast<float>(a.real),
                            static_cast<float>(b.real)));
    if (a.integer.is_constant() && b.integer.is_constant()) {
      return Number(Compute(op.fn, a.integer.offset(), b.integer.offset()));
    }
    if (IsComparison(op.fn)) return Compare(op.fn, a.integer, b.integer);
    return dtype == DType::kBool ? Logic(op.fn, a.integer, b.integer)
                                 : Symbolic(op.fn, a.integer, b.integer);
  }

  Element Get(const Reduce& op, Extents index, int64_t) const {
    const KnownTensor& x = *operands_[0];
    const std::optional<Fn> fn =
        op.kind == Reduction::kSum ? Fn::kAdd : EnumFromName<Fn>(Name(op.kind));
    if (!fn || IsFloat(dtype_) || x.shape[op.axis] == 0) return std::nullopt;
    Element result = At(x, index);
    while (result && ++index[op.axis] < x.shape[op.axis])
      result = Symbolic(*fn, result->integer, At(x, index).integer);
    return result;
  }

  template <class OtherOp>
  Element Get(const OtherOp&, const Extents&, int64_t) const {
    return std::nullopt;
  }

 private:
  // Empty for a u64 that is no i64.
  template <class T>
  Element Number(T value) const {
    return VisitStorage(dtype_, [&]<class S>(S) -> Element {
      const auto stored = Convert<S>(value);
      if (IsUnsigned(dtype_) && Convert<int64_t>(stored) < 0) return {};
      return IsFloat(dtype_) ? KnownElement{.real = Convert<double>(stored)}
                             : KnownElement{Convert<int64_t>(stored)};
    });
  }

  // Empty if the value might wrap in a type other than i64.
  Element Integer(const Dim& value) const {
    const Range bounds = value.Bounds(ranges_);
    const bool fits = RoundTo(dtype_, bounds.min) == bounds.min &&
                      RoundTo(dtype_, bounds.max) == bounds.max &&
                      (!IsUnsigned(dtype_) || bounds.min >= 0);
    if (!value.valid() || (!fits && dtype_ != DType::kBool)) {
      return std::nullopt;
    }
    return KnownElement{value.Simplify(ranges_)};
  }

  Element Compare(Fn fn, const Dim& a, const Dim& b) const {
    // Decided if every sign that a - b can have gives the same answer.
    std::set<int64_t> answers;
    if (!ProveLessEqual(b, a, ranges_))
      answers.insert(Compute<int64_t>(fn, -1, 0));
    if (!ProveLessEqual(a, b, ranges_))
      answers.insert(Compute<int64_t>(fn, 1, 0));
    if (!ProveLessEqual(a + 1, b, ranges_) &&
        !ProveLessEqual(b + 1, a, ranges_))
      answers.insert(Compute<int64_t>(fn, 0, 0));
    if (answers.size() == 1) return Number(*answers.begin());
    const auto positive = [](const Dim& x) { return Min(Max(x, 0), 1); };
    const int64_t tie = Compute<int64_t>(fn, 0, 0);
    return Integer(positive(b - a) * (Compute<int64_t>(fn, -1, 0) - tie) +
                   positive(a - b) * (Compute<int64_t>(fn, 1, 0) - tie) + tie);
  }

  // Of 0s and 1s.
  Element Logic(Fn fn, const Dim& a, const Dim& b) const {
    if (fn == Fn::kNot) return Integer(1 - a);
    if (fn == Fn::kAnd) return Integer(Min(a, b));
    if (fn == Fn::kOr) return Integer(Max(a, b));
    return fn == Fn::kXor ? Integer(Max(a, b) - Min(a, b)) : std::nullopt;
  }

  Element Symbolic(Fn fn, const Dim& a, const Dim& b) const {
    switch (fn) {
      case Fn::kNeg:
        return Integer(a * -1);
      case Fn::kAbs:
        return Integer(Max(a, a * -1));
      case Fn::kAdd:
        return Integer(a + b);
      case Fn::kSub:
        return Integer(a - b);
      case Fn::kMul:
        return Integer(a * b);
      case Fn::kMin:
        return Integer(Min(a, b));
      case Fn::kMax:
        return Integer(Max(a, b));
      case Fn::kDiv:
      case Fn::kRem: {
        if (!ProveLessEqual(0, b, ranges_)) return std::nullopt;
        // It truncates, so it is the floor only from 0 on.
        const Dim quotient = FloorDiv(Max(a, 0).Simplify(ranges_), b) -
                             FloorDiv(Max(a * -1, 0).Simplify(ranges_), b);
        return Integer(fn == Fn::kDiv ? quotient : a - quotient * b);
      }
      default:
        return std::nullopt;
    }
  }

  std::span<const KnownTensor* const> operands_;
  const SymbolRanges& ranges_;
  DType dtype_;
};

}  // namespace

std::optional<Tensor> KnownTensor::ToTensor() const {
  Tensor tensor(dtype, shape);
  for (int64_t i = 0; i < tensor.size(); ++i) {
    if (!elements[i].integer.is_constant()) return std::nullopt;
    IsFloat(dtype) ? tensor.SetDouble(i, elements[i].real)
                   : tensor.SetInt(i, elements[i].integer.offset());
  }
  return tensor;
}

std::optional<KnownTensor> EvaluateKnown(
    const Node& node, std::span<const KnownTensor* const> operands,
    const SymbolRanges& ranges) {
  if (node.Is<Parameter>() || node.Is<Opaque>() || node.Is<Branch>() ||
      node.IsControl() || node.IsCollective() || node.HasDecomposition())
    return std::nullopt;
  const std::optional<Extents> shape = ConstantExtents(node.types[0].shape);
  if (!shape || Product(*shape) > kMaxKnownElements) return std::nullopt;
  KnownTensor result{node.types[0].dtype, *shape, {}};
  result.elements.reserve(Product(*shape));
  const Evaluator evaluator(operands, ranges, result.dtype);
  Extents index(shape->size());
  for (int64_t flat = 0; flat < Product(*shape);
       ++flat, NextIndex(index, *shape)) {
    Element element = std::visit(
        [&](const auto& op) { return evaluator.Get(op, index, flat); },
        node.op);
    if (!element) return std::nullopt;
    result.elements.push_back(*std::move(element));
  }
  return result;
}

}  // namespace graft
