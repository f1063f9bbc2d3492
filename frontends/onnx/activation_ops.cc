// Activations, and the other functions of a float that take several of our ops.
#include <cmath>
#include <numbers>

#include "graft/frontends/onnx/formula.h"

namespace graft::onnx {
namespace {

// Works on the first input, in at least f32.
using Body = Value (*)(NodeContext& c, Builder& b, Value x);

// The result rounds once.
Lowering Composite(Body body, int required_inputs = 1) {
  return {required_inputs, [body](NodeContext& c) {
            Builder& b = c.builder();
            return b.CastTo(body(c, b, c.Widened(c.input(0))),
                            c.dtype(c.input(0)));
          }};
}

Value Times(Builder& b, Value x, double factor) {
  return factor == 1 ? x : b.Apply(Fn::kMul, x, factor);
}

Value WherePositive(NodeContext& c, Value x, Value otherwise) {
  return c.Apply(Fn::kSelect, {c.builder().Apply(Fn::kGt, x, 0), x, otherwise});
}

Value TimesGate(Builder& b, Value x, Value gate) {
  const Value half = b.Apply(Fn::kMul, x, 0.5);
  return b.Apply(Fn::kMul, {half, b.Apply(Fn::kAdd, gate, 1)});
}

Value ExactGelu(NodeContext&, Builder& b, Value x) {
  return TimesGate(b, x,
                   b.Apply(Fn::kErf, {Times(b, x, 1 / std::numbers::sqrt2)}));
}

Value TanhGelu(NodeContext&, Builder& b, Value x) {
  const Value factor =
      b.Apply(Fn::kAdd, Times(b, b.Apply(Fn::kMul, {x, x}), 0.044715), 1);
  const Value inner =
      Times(b, b.Apply(Fn::kMul, {x, factor}), std::sqrt(2 / std::numbers::pi));
  return TimesGate(b, x, b.Apply(Fn::kTanh, {inner}));
}

Value Gelu(NodeContext& c, Builder& b, Value x) {
  const auto form = c.Choice("approximate", {"none", "tanh"});
  b.Fail(form.status());
  return form.value_or("") == "tanh" ? TanhGelu(c, b, x) : ExactGelu(c, b, x);
}

Value SigmoidGated(Builder& b, Value x, double alpha) {
  return b.Apply(Fn::kMul, {x, b.Apply(Fn::kSigmoid, {Times(b, x, alpha)})});
}

Value Swish(NodeContext& c, Builder& b, Value x) {
  return SigmoidGated(b, x, c.Float("alpha", 1));
}

Value QuickGelu(NodeContext& c, Builder& b, Value x) {
  return SigmoidGated(b, x, c.Float("alpha", 1.702));
}

template <Body Activation>
Value AfterBias(NodeContext& c, Builder& b, Value x) {
  return Activation(
      c, b, c.has(1) ? c.Apply(Fn::kAdd, {x, c.Widened(c.input(1))}) : x);
}

template <Body Activation>
Value Gating(NodeContext& c, Builder& b, Value x) {
  return c.Apply(Fn::kMul, {Activation(c, b, x), c.Widened(c.input(1))});
}

Value Elu(NodeContext& c, Builder& b, Value x) {
  return WherePositive(c, x,
                       Times(b, b.Apply(Fn::kExpm1, {x}), c.Float("alpha", 1)));
}

Value Selu(NodeContext& c, Builder& b, Value x) {
  const Value below =
      Times(b, b.Apply(Fn::kExpm1, {x}), c.Float("alpha", 1.6732632423543772));
  return Times(b, WherePositive(c, x, below),
               c.Float("gamma", 1.0507009873554805));
}

Value Celu(NodeContext& c, Builder& b, Value x) {
  const double alpha = c.Float("alpha", 1);
  return WherePositive(
      c, x, Times(b, b.Apply(Fn::kExpm1, {Times(b, x, 1 / alpha)}), alpha));
}

Value LeakyRelu(NodeContext& c, Builder& b, Value x) {
  return WherePositive(c, x, Times(b, x, c.Float("alpha", 0.01)));
}

Value PRelu(NodeContext& c, Builder&, Value x) {
  return WherePositive(c, x, c.Apply(Fn::kMul, {x, c.Widened(c.input(1))}));
}

Value ThresholdedRelu(NodeContext& c, Builder& b, Value x) {
  return b.Apply(Fn::kSelect, {b.Apply(Fn::kGt, x, c.Float("alpha", 1)), x,
                               b.Scalar(c.dtype(x), 0)});
}

// Its attributes are floats, also for integers.
Value Shrink(NodeContext& c, Builder& b, Value given) {
  const Formula x(
      c, IsFloat(c.dtype(given)) ? given : b.CastTo(given, DType::kF64));
  const double limit = c.Float("lambd", 0.5);
  const double bias = c.Float("bias", 0);
  return (x + bias).If(x < -limit, (x - bias).If(x > limit, 0));
}

Value Ramp(Builder& b, Value x, double slope, double at_zero) {
  const Value line = b.Apply(Fn::kAdd, Times(b, x, slope), at_zero);
  return b.Apply(Fn::kMax, b.Apply(Fn::kMin, line, 1), 0);
}

Value HardSigmoid(NodeContext& c, Builder& b, Value x) {
  return Ramp(b, x, c.Float("alpha", 0.2), c.Float("beta", 0.5));
}

Value HardSwish(NodeContext&, Builder& b, Value x) {
  return b.Apply(Fn::kMul, {x, Ramp(b, x, 1.0 / 6, 0.5)});
}

Value Log1p(NodeContext& c, Builder&, Value x) { return c.Log1p(x); }

Value Softplus(NodeContext& c, Builder& b, Value x) {
  const Value small =
      b.Apply(Fn::kExp, {b.Apply(Fn::kNeg, {b.Apply(Fn::kAbs, {x})})});
  return b.Apply(Fn::kAdd, {b.Apply(Fn::kMax, x, 0), c.Log1p(small)});
}

Value Softsign(NodeContext&, Builder& b, Value x) {
  return b.Apply(Fn::kDiv, {x, b.Apply(Fn::kAdd, b.Apply(Fn::kAbs, {x}), 1)});
}

Value Mish(NodeContext& c, Builder& b, Value x) {
  return b.Apply(Fn::kMul, {x, b.Apply(Fn::kTanh, {Softplus(c, b, x)})});
}

Value Tan(NodeContext&, Builder& b, Value x) {
  return b.Apply(Fn::kDiv, {b.Apply(Fn::kSin, {x}), b.Apply(Fn::kCos, {x})});
}

template <Fn Exponential, Fn Join>
Value Hyperbolic(NodeContext&, Builder& b, Value x) {
  const Value falling = b.Apply(Exponential, {b.Apply(Fn::kNeg, {x})});
  return Times(b, b.Apply(Join, {b.Apply(Exponential, {x}), falling}), 0.5);
}

// A tie goes to the even number.
Value Round(NodeContext&, Builder& b, Value x) {
  const Value below = b.Apply(Fn::kFloor, {x});
  const Value fraction = b.Apply(Fn::kSub, {x, below});
  const Value half = b.Apply(Fn::kMul, below, 0.5);
  const Value odd = b.Apply(Fn::kSub, {half, b.Apply(Fn::kFloor, {half})});
  const Value tipped =
      b.Apply(Fn::kSelect, {b.Apply(Fn::kEq, fraction, 0.5),
                            b.Apply(Fn::kAdd, {fraction, odd}), fraction});
  const Value up = b.Apply(Fn::kGt, tipped, 0.5);
  return b.Apply(Fn::kSelect, {up, b.Apply(Fn::kCeil, {x}), below});
}

}  // namespace

Lowerings ActivationLowerings() {
  return {
      {"Celu", Composite(Celu)},
      {"Cosh", Composite(Hyperbolic<Fn::kExp, Fn::kAdd>)},
      {"Elu", Composite(Elu)},
      {"GeGLU", Composite(Gating<Gelu>, 2)},
      {"Gelu", Composite(Gelu)},
      {"HardSigmoid", Composite(HardSigmoid)},
      {"HardSwish", Composite(HardSwish)},
      {"LeakyRelu", Composite(LeakyRelu)},
      {"Log1p", Composite(Log1p)},
      {"Mish", Composite(Mish)},
      {"PRelu", Composite(PRelu, 2)},
      {"Round", Composite(Round)},
      {"Selu", Composite(Selu)},
      {"Shrink", Composite(Shrink)},
      {"Sinh", Composite(Hyperbolic<Fn::kExpm1, Fn::kSub>)},
      {"Softplus", Composite(Softplus)},
      {"Softsign", Composite(Softsign)},
      {"SwiGLU", Composite(Gating<Swish>, 2)},
      {"Swish", Composite(Swish)},
      {"Tan", Composite(Tan)},
      {"ThresholdedRelu", Composite(ThresholdedRelu)},
      {"com.microsoft.BiasGelu", Composite(AfterBias<ExactGelu>, 2)},
      {"com.microsoft.FastGelu", Composite(AfterBias<TanhGelu>)},
      {"com.microsoft.Gelu", Composite(ExactGelu)},
      {"com.microsoft.QuickGelu", Composite(QuickGelu)},
  };
}

}  // namespace graft::onnx
