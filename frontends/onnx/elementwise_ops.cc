// ONNX ops that work on each element.
#include <cmath>
#include <limits>
#include <numbers>

#include "graft/frontends/onnx/node_context.h"
#include "graft/ir/support/text.h"

namespace graft::onnx {
namespace {

using Result = absl::StatusOr<Value>;

Lowering Direct(Fn fn) {
  return {Arity(fn), [fn](NodeContext& c) { return c.Apply(fn, c.inputs()); }};
}

Lowering Folded(Fn fn) {
  return {1, [fn](NodeContext& c) {
            Value result = c.input(0);
            for (size_t i = 1; i < c.inputs().size(); ++i)
              result = c.Apply(fn, {result, c.input(i)});
            return result;
          }};
}

// One ONNX op that takes several of ours: it computes in f32 and rounds once.
Lowering Composite(Result (*body)(NodeContext&, Builder&, Value)) {
  return {
      1, [body](NodeContext& c) -> Result {
        Builder& b = c.builder();
        const DType dtype = c.type(c.input(0)).dtype;
        GRAFT_ASSIGN_OR_RETURN(
            const Value y,
            body(c, b,
                 b.CastTo(c.input(0), IsHalf(dtype) ? DType::kF32 : dtype)));
        return b.CastTo(y, dtype);
      }};
}

Result Gelu(NodeContext& c, Builder& b, Value x) {
  const std::string form = c.String("approximate", "none");
  Value gate;
  if (form == "none") {
    gate = b.Apply(Fn::kErf, {b.Apply(Fn::kMul, x, 1 / std::numbers::sqrt2)});
  } else if (form == "tanh") {
    const Value factor = b.Apply(
        Fn::kAdd, b.Apply(Fn::kMul, b.Apply(Fn::kMul, {x, x}), 0.044715), 1);
    gate = b.Apply(Fn::kTanh, {b.Apply(Fn::kMul, b.Apply(Fn::kMul, {x, factor}),
                                       std::sqrt(2 / std::numbers::pi))});
  } else {
    return InvalidArgument("approximate is {}, not \"none\" or \"tanh\"",
                           Quote(form));
  }
  const Value half = b.Apply(Fn::kMul, x, 0.5);
  return b.Apply(Fn::kMul, {half, b.Apply(Fn::kAdd, gate, 1)});
}

Result Elu(NodeContext& c, Builder& b, Value x) {
  const Value below =
      b.Apply(Fn::kMul, b.Apply(Fn::kExpm1, {x}), c.Float("alpha", 1));
  return b.Apply(Fn::kSelect, {b.Apply(Fn::kGt, x, 0), x, below});
}

Result Pow(NodeContext& c) {
  Builder& b = c.builder();
  const DType dtype = c.type(c.input(0)).dtype;
  DType wide = IsFloat(dtype) ? dtype : DType::kF64;
  if (IsHalf(dtype) && c.type(c.input(1)).dtype != dtype) wide = DType::kF32;
  return b.CastTo(c.Apply(Fn::kPow, {b.CastTo(c.input(0), wide),
                                     b.CastTo(c.input(1), wide)}),
                  dtype);
}

// One size modulo a positive one, whatever the sign of the first.
std::optional<Value> ModOfSizes(NodeContext& c) {
  FoldingBuilder& b = c.builder();
  const KnownTensor* left = b.Known(c.input(0));
  const KnownTensor* right = b.Known(c.input(1));
  for (const KnownTensor* known : {left, right}) {
    if (known == nullptr || known->dtype != DType::kI64 ||
        known->elements.size() != 1)
      return std::nullopt;
  }
  const Dim& x = left->elements[0].integer;
  const Dim& y = right->elements[0].integer;
  const Dim rest = x - FloorDiv(x, y) * y;
  if (!rest.valid() || !ProveLessEqual(1, y, c.solver().ranges()))
    return std::nullopt;
  return b.ReshapeTo(
      b.Add(Size{rest}),
      Shape(std::max(left->shape.size(), right->shape.size()), 1));
}

Result Mod(NodeContext& c) {
  const Value divisor = c.input(1);
  const Value rest = c.Apply(Fn::kRem, {c.input(0), divisor});
  if (c.Int("fmod", 0) != 0) return rest;
  if (const std::optional<Value> size = ModOfSizes(c)) return *size;
  // The result takes the divisor's sign.
  Builder& b = c.builder();
  const Value opposite = c.Apply(
      Fn::kXor, {b.Apply(Fn::kLt, rest, 0), b.Apply(Fn::kLt, divisor, 0)});
  if (const KnownTensor* known = c.builder().Known(opposite);
      known && known->elements.size() == 1 && known->elements[0].integer == 0) {
    return rest;
  }
  const Value shifted =
      c.Apply(Fn::kAnd, {opposite, b.Apply(Fn::kNe, rest, 0)});
  return c.Apply(Fn::kSelect,
                 {shifted, c.Apply(Fn::kAdd, {rest, divisor}), rest});
}

Result Clip(NodeContext& c) {
  Value x = c.input(0);
  if (c.input(1).valid()) x = c.Apply(Fn::kMax, {x, c.input(1)});
  return c.input(2).valid() ? c.Apply(Fn::kMin, {x, c.input(2)}) : x;
}

Result IsInf(NodeContext& c) {
  Builder& b = c.builder();
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  const Value x = b.CastTo(c.input(0), DType::kF64);
  // Nothing equals NaN, which stands in for a sign that is not wanted.
  const auto equals = [&](const char* wanted, double value) {
    return b.Apply(Fn::kEq, x, c.Int(wanted, 1) != 0 ? value : std::nan(""));
  };
  return b.Apply(Fn::kOr, {equals("detect_positive", kInfinity),
                           equals("detect_negative", -kInfinity)});
}

Result CastOp(NodeContext& c) {
  GRAFT_ASSIGN_OR_RETURN(const DType dtype, ToDType(c.Int("to", 0)));
  if (dtype == DType::kF8E4M3 && c.Int("saturate", 1) == 0)
    return Unimplemented("saturate=0 is not supported");
  return c.builder().CastTo(c.input(0), dtype);
}

Result Dropout(NodeContext& c) {
  if (c.input(2).valid()) {
    const KnownTensor* training = c.builder().Known(c.input(2));
    if (training == nullptr || training->elements.size() != 1 ||
        training->elements[0].integer != 0) {
      return Unimplemented("training mode is not supported");
    }
  }
  Builder& b = c.builder();
  c.further_outputs() = {
      b.Add(Broadcast{c.shape(c.input(0))}, {b.Scalar(DType::kBool, 1)})};
  return c.input(0);
}

Result Reciprocal(NodeContext& c) {
  return c.Apply(Fn::kDiv,
                 {c.builder().Scalar(c.type(c.input(0)).dtype, 1), c.input(0)});
}

}  // namespace

Lowerings ElementwiseLowerings() {
  return {
      {"Abs", Direct(Fn::kAbs)},
      {"Add", Direct(Fn::kAdd)},
      {"And", Direct(Fn::kAnd)},
      {"Cast", {1, CastOp}},
      {"CastLike",
       {2,
        [](NodeContext& c) {
          return c.builder().CastTo(c.input(0), c.type(c.input(1)).dtype);
        }}},
      {"Ceil", Direct(Fn::kCeil)},
      {"Clip", {1, Clip}},
      {"Cos", Direct(Fn::kCos)},
      {"Div", Direct(Fn::kDiv)},
      {"Dropout", {1, Dropout}},
      {"Elu", Composite(Elu)},
      {"Equal", Direct(Fn::kEq)},
      {"Erf", Direct(Fn::kErf)},
      {"Exp", Direct(Fn::kExp)},
      {"Floor", Direct(Fn::kFloor)},
      {"Gelu", Composite(Gelu)},
      {"Greater", Direct(Fn::kGt)},
      {"GreaterOrEqual", Direct(Fn::kGe)},
      {"Identity", {1, [](NodeContext& c) { return c.input(0); }}},
      {"IsInf", {1, IsInf}},
      {"IsNaN", Direct(Fn::kIsNan)},
      {"Less", Direct(Fn::kLt)},
      {"LessOrEqual", Direct(Fn::kLe)},
      {"Log", Direct(Fn::kLog)},
      {"Max", Folded(Fn::kMax)},
      {"Min", Folded(Fn::kMin)},
      {"Mod", {2, Mod}},
      {"Mul", Direct(Fn::kMul)},
      {"Neg", Direct(Fn::kNeg)},
      {"Not", Direct(Fn::kNot)},
      {"Or", Direct(Fn::kOr)},
      {"Pow", {2, Pow}},
      {"Reciprocal", {1, Reciprocal}},
      {"Relu",
       {1,
        [](NodeContext& c) {
          return c.builder().Apply(Fn::kMax, c.input(0), 0);
        }}},
      {"Sigmoid", Direct(Fn::kSigmoid)},
      {"Sin", Direct(Fn::kSin)},
      {"Sqrt", Direct(Fn::kSqrt)},
      {"Sub", Direct(Fn::kSub)},
      {"Sum", Folded(Fn::kAdd)},
      {"Tanh", Direct(Fn::kTanh)},
      {"Where", Direct(Fn::kSelect)},
      {"Xor", Direct(Fn::kXor)},
  };
}

}  // namespace graft::onnx
