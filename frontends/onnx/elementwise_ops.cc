// ONNX ops that work on each element.
#include <cfloat>
#include <cmath>
#include <limits>

#include "graft/frontends/onnx/node_context.h"

namespace graft::onnx {
namespace {

Lowering Direct(Fn fn) {
  return {Arity(fn), [fn](NodeContext& c) { return c.Apply(fn, c.inputs()); }};
}

Value Fold(NodeContext& c, Fn fn) {
  Value result = c.input(0);
  for (size_t i = 1; i < c.inputs().size(); ++i)
    result = c.Apply(fn, {result, c.input(i)});
  return result;
}

Lowering Folded(Fn fn) {
  return {1, [fn](NodeContext& c) { return Fold(c, fn); }};
}

Result Mean(NodeContext& c) {
  return c.builder().Apply(Fn::kDiv, Fold(c, Fn::kAdd),
                           static_cast<double>(c.inputs().size()));
}

// Zero and NaN stay as they are.
Result Sign(NodeContext& c) {
  Builder& b = c.builder();
  const Value x = c.input(0);
  const auto where = [&](Fn compare, double sign, Value otherwise) {
    return b.Apply(Fn::kSelect, {b.Apply(compare, x, 0),
                                 b.Scalar(c.dtype(x), sign), otherwise});
  };
  return where(Fn::kGt, 1, where(Fn::kLt, -1, x));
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
  if (!rest.valid() || !c.solver().AssumeAtLeast(y, 1)) return std::nullopt;
  return b.ReshapeTo(
      b.Add(Size{rest}),
      Shape(std::max(left->shape.size(), right->shape.size()), 1));
}

Result Mod(NodeContext& c) {
  if (c.Flag("fmod")) return c.Apply(Fn::kRem, {c.input(0), c.input(1)});
  if (const std::optional<Value> size = ModOfSizes(c)) return *size;
  return c.Modulo(c.input(0), c.input(1));
}

// Before opset 11 the bounds are attributes, by default the finite floats' own.
Result Clip(NodeContext& c) {
  Value x = c.input(0);
  if (c.opset() < 11) {
    Builder& b = c.builder();
    const double most = c.dtype(x) == DType::kF64   ? DBL_MAX
                        : c.dtype(x) == DType::kF16 ? 65504
                                                    : FLT_MAX;
    return b.Apply(Fn::kMin, b.Apply(Fn::kMax, x, c.Float("min", -most)),
                   c.Float("max", most));
  }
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

Value Convert(NodeContext& c, DType dtype) {
  Builder& b = c.builder();
  Value x = c.input(0);
  if (dtype == DType::kF8E4M3 && c.Int("saturate", 1) == 0) {
    // Halfway from the type's greatest value to the next that it would have.
    constexpr double kRoundsToGreatest = 464;
    x = b.CastTo(x, DType::kF64);
    const Value fits =
        b.Apply(Fn::kLe, b.Apply(Fn::kAbs, {x}), kRoundsToGreatest);
    x = b.Apply(Fn::kSelect, {fits, x, b.Scalar(DType::kF64, std::nan(""))});
  }
  return b.CastTo(x, dtype);
}

Result CastOp(NodeContext& c) {
  GRAFT_ASSIGN_OR_RETURN(const DType dtype, ToDType(c.Int("to", 0)));
  return Convert(c, dtype);
}

Result BitCast(NodeContext& c) {
  const DType from = c.dtype(c.input(0));
  GRAFT_ASSIGN_OR_RETURN(const DType to, ToDType(c.Int("to", 0)));
  if (SizeOf(from) != SizeOf(to))
    return InvalidArgument("{} and {} differ in width", Name(from), Name(to));
  if (from != to && (IsFloat(from) || IsFloat(to)))
    return Unimplemented("the bits of a float are not supported");
  return c.builder().CastTo(c.input(0), to);
}

Result BitShift(NodeContext& c) {
  if (!c.Has("direction")) return InvalidArgument("has no direction");
  GRAFT_ASSIGN_OR_RETURN(const std::string direction,
                         c.Choice("direction", {"LEFT", "RIGHT"}));
  return c.Apply(direction == "LEFT" ? Fn::kShl : Fn::kShr, c.inputs());
}

Result BitwiseNot(NodeContext& c) {
  const Tensor ones = Tensor::FromInts(c.dtype(c.input(0)), {}, {-1});
  return c.Apply(Fn::kBitXor, {c.input(0), c.builder().Add(Constant{ones})});
}

Result Reciprocal(NodeContext& c) {
  return c.Apply(Fn::kDiv,
                 {c.builder().Scalar(c.type(c.input(0)).dtype, 1), c.input(0)});
}

}  // namespace

Lowerings ElementwiseLowerings() {
  return {
      {"Abs", Direct(Fn::kAbs)},
      {"Acos", Direct(Fn::kAcos)},
      {"Acosh", Direct(Fn::kAcosh)},
      {"Add", Direct(Fn::kAdd)},
      {"And", Direct(Fn::kAnd)},
      {"Asin", Direct(Fn::kAsin)},
      {"Asinh", Direct(Fn::kAsinh)},
      {"Atan", Direct(Fn::kAtan)},
      {"Atanh", Direct(Fn::kAtanh)},
      {"BitCast", {1, BitCast}},
      {"BitShift", {2, BitShift}},
      {"BitwiseAnd", Direct(Fn::kBitAnd)},
      {"BitwiseNot", {1, BitwiseNot}},
      {"BitwiseOr", Direct(Fn::kBitOr)},
      {"BitwiseXor", Direct(Fn::kBitXor)},
      {"Cast", {1, CastOp}},
      {"CastLike",
       {2, [](NodeContext& c) { return Convert(c, c.dtype(c.input(1))); }}},
      {"Ceil", Direct(Fn::kCeil)},
      {"Clip", {1, Clip}},
      {"Cos", Direct(Fn::kCos)},
      {"Div", Direct(Fn::kDiv)},
      {"Equal", Direct(Fn::kEq)},
      {"Erf", Direct(Fn::kErf)},
      {"Expm1", Direct(Fn::kExpm1)},
      {"Floor", Direct(Fn::kFloor)},
      {"Greater", Direct(Fn::kGt)},
      {"GreaterOrEqual", Direct(Fn::kGe)},
      {"IsInf", {1, IsInf}},
      {"IsNaN", Direct(Fn::kIsNan)},
      {"Less", Direct(Fn::kLt)},
      {"LessOrEqual", Direct(Fn::kLe)},
      {"Log", Direct(Fn::kLog)},
      {"Max", Folded(Fn::kMax)},
      {"Mean", {1, Mean}},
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
      {"Sign", {1, Sign}},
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
