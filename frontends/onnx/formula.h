// Operators for values, so that a lowering's arithmetic reads as it is written
// on paper.
#pragma once

#include <concepts>

#include "graft/frontends/onnx/node_context.h"

namespace graft::onnx {

// A value, and the context that further ops go to. Operands broadcast, and a
// number or a size takes the element type of the formula that it meets.
class Formula {
 public:
  Formula(NodeContext& c, Value value) : c_(&c), value_(value) {}

  static Formula Input(NodeContext& c, size_t i) { return {c, c.input(i)}; }
  // As f32 if it is a narrower float.
  static Formula WideInput(NodeContext& c, size_t i) {
    return {c, c.Widened(c.input(i))};
  }
  static Formula OfSize(NodeContext& c, const Dim& size) {
    return {c, c.builder().Add(Size{size})};
  }
  // 0, 1, ... along one axis of `shape`, as i64.
  static Formula Along(NodeContext& c, const Shape& shape, int64_t axis) {
    return {c, c.Coordinate(shape, axis)};
  }
  static Formula Count(NodeContext& c, const Dim& length) {
    return {c, c.builder().Add(Iota{length})};
  }

  // NOLINTNEXTLINE(google-explicit-constructor): a formula is a value.
  operator Value() const { return value_; }
  bool valid() const { return value_.valid(); }
  DType dtype() const { return c_->dtype(value_); }
  Shape shape() const { return c_->shape(value_); }
  Dim extent(int64_t axis) const { return c_->extent(value_, axis); }

  // An operand for this formula.
  Formula Like(Value value) const { return {*c_, value}; }
  Formula Like(double number) const {
    return Like(c_->builder().Scalar(dtype(), number));
  }
  Formula Like(const Dim& size) const { return OfSize(*c_, size).As(dtype()); }

  template <class... Others>
  Formula Apply(Fn fn, const Others&... others) const {
    return Like(c_->Apply(fn, {value_, Like(others)...}));
  }
  template <class Least, class Most>
  Formula Clamped(const Least& least, const Most& most) const {
    return Apply(Fn::kMax, least).Apply(Fn::kMin, most);
  }
  // This where the condition holds.
  template <class Other>
  Formula If(Value condition, const Other& otherwise) const {
    return Like(c_->Apply(Fn::kSelect, {condition, value_, Like(otherwise)}));
  }
  Formula Times(Value matrix) const { return Like(c_->MatMul(value_, matrix)); }
  // The entries of an axis that `indices` name.
  Formula At(int64_t axis, Value indices) const {
    return Like(c_->builder().Add(Gather{axis}, {value_, indices}));
  }
  // Without that axis.
  Formula Summed(int64_t axis) const {
    return Like(c_->Reduced(value_, Reduction::kSum, {axis})).Entry(axis, 0);
  }

  Formula As(DType to) const { return Like(c_->builder().CastTo(value_, to)); }
  Formula Reshaped(Shape to) const {
    return Like(c_->builder().ReshapeTo(value_, std::move(to)));
  }
  Formula Permuted(Extents order) const {
    return Like(c_->builder().Permute(value_, std::move(order)));
  }
  Formula Part(int64_t axis, const Dim& start, const Dim& length) const {
    return Like(c_->Part(value_, axis, start, length));
  }
  Formula Entry(int64_t axis, const Dim& index) const {
    return Like(c_->Entry(value_, axis, index));
  }
  // Cut or filled with zeros at the end of an axis.
  Formula Resized(int64_t axis, const Dim& length) const {
    return Like(c_->Padded(value_, axis, 0, length - extent(axis), Like(0)));
  }
  // With one axis moved, and the others in their order.
  Formula Moved(int64_t from, int64_t to) const {
    return Like(c_->MoveAxis(value_, from, to));
  }

 private:
  NodeContext* c_;
  Value value_;
};

template <class A, class B>
concept EitherIsFormula = std::same_as<A, Formula> || std::same_as<B, Formula>;

template <class A, class B>
Formula Combine(Fn fn, const A& a, const B& b) {
  if constexpr (std::same_as<A, Formula>) {
    return a.Apply(fn, b);
  } else {
    return b.Like(a).Apply(fn, b);
  }
}

#define GRAFT_FORMULA_OPERATOR(symbol, fn)          \
  template <class A, class B>                       \
    requires EitherIsFormula<A, B>                  \
  Formula operator symbol(const A& a, const B& b) { \
    return Combine(Fn::fn, a, b);                   \
  }
GRAFT_FORMULA_OPERATOR(+, kAdd)
GRAFT_FORMULA_OPERATOR(-, kSub)
GRAFT_FORMULA_OPERATOR(*, kMul)
GRAFT_FORMULA_OPERATOR(/, kDiv)
GRAFT_FORMULA_OPERATOR(%, kRem)
GRAFT_FORMULA_OPERATOR(<, kLt)
GRAFT_FORMULA_OPERATOR(<=, kLe)
GRAFT_FORMULA_OPERATOR(>, kGt)
GRAFT_FORMULA_OPERATOR(>=, kGe)
GRAFT_FORMULA_OPERATOR(&, kAnd)
#undef GRAFT_FORMULA_OPERATOR

}  // namespace graft::onnx
