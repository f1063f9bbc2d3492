// ONNX ops that draw random numbers. A number is a hash of its place in the
// tensor, its node, the seed and the run, so every device draws the same.
#include <bit>
#include <cmath>
#include <numbers>

#include "graft/frontends/onnx/formula.h"
#include "graft/ir/control.h"

namespace graft::onnx {
namespace {

class Generator {
 public:
  explicit Generator(NodeContext& c) : c_(c) {}

  // In [0, 1), and exact in `dtype`. Each call draws other numbers.
  Formula Uniform(const Shape& shape, DType dtype) {
    constexpr int kWordBits = 32;
    const int precision = Precision(dtype);
    const int bits = std::min(precision, kWordBits);
    const DType wide = dtype == DType::kF64 ? dtype : DType::kF32;
    const auto fraction = [&](int count, int scale) {
      return Words(shape).Apply(Fn::kShr, kWordBits - count).As(wide) *
             std::ldexp(1, -scale);
    };
    const Formula coarse = fraction(bits, bits);
    return bits == precision ? coarse
                             : coarse + fraction(precision - bits, precision);
  }

  // By Box and Muller's method.
  Formula Normal(const Shape& shape, DType dtype) {
    if (dtype != DType::kF64) dtype = DType::kF32;
    const Formula radius =
        ((1 - Uniform(shape, dtype)).Apply(Fn::kLog) * -2).Apply(Fn::kSqrt);
    return radius *
           (Uniform(shape, dtype) * (2 * std::numbers::pi)).Apply(Fn::kCos);
  }

 private:
  static int Precision(DType dtype) {
    if (dtype == DType::kF16) return 11;
    if (dtype == DType::kBF16) return 8;
    return dtype == DType::kF64 ? 53 : 24;
  }

  // A bijection of u32 where each bit changes half of the others. The constants
  // are those of Wellons's lowbias32.
  static Formula Mixed(Formula x) {
    const auto folded = [](const Formula& y, int shift) {
      return y.Apply(Fn::kBitXor, y.Apply(Fn::kShr, shift));
    };
    x = folded(x, 16) * 0x7feb352d;
    x = folded(x, 15) * 0x846ca68b;
    return folded(x, 16);
  }

  // FNV-1a, which unlike std::hash is the same everywhere.
  static uint64_t Hashed(std::string_view text) {
    uint64_t hash = 0xcbf29ce484222325;
    for (const char byte : text)
      hash = (hash ^ static_cast<uint8_t>(byte)) * 0x100000001b3;
    return hash;
  }

  Formula Words(const Shape& shape) {
    const auto symbol = [&](const char* name) {
      return Formula::OfSize(c_, Dim::Symbol(name)).As(DType::kU32);
    };
    const uint64_t node = Hashed(
        fmt::format("{} {} {}", calls_++, c_.Float("seed", 0), c_.name()));
    Formula key(c_, c_.builder().Add(Constant{Tensor::FromInts(
                        DType::kU32, {2},
                        {static_cast<uint32_t>(node),
                         static_cast<uint32_t>(node >> 32)})}));
    if (!c_.Has("seed")) key = Mixed(key + symbol(kSeedSymbol));
    key = Mixed(key + symbol(kDrawSymbol));
    const Formula place =
        Formula::Count(c_, ElementCount(shape)).As(DType::kU32);
    return Mixed(Mixed(place + key.Entry(0, 0))
                     .Apply(Fn::kBitXor, key.Entry(0, 1)))
        .Reshaped(shape);
  }

  NodeContext& c_;
  int calls_ = 0;
};

// That of input 0, if there is one, unless the node states another.
absl::StatusOr<Type> DrawnType(NodeContext& c) {
  const Extents stated = c.IntList("shape");
  Type type = c.has(0) ? c.type(c.input(0))
                       : Type{DType::kF32, {stated.begin(), stated.end()}};
  if (c.Has("dtype")) {
    GRAFT_ASSIGN_OR_RETURN(type.dtype, ToDType(c.Int("dtype", 0)));
  }
  return type;
}

Result RandomUniform(NodeContext& c) {
  GRAFT_ASSIGN_OR_RETURN(const Type type, DrawnType(c));
  const double low = c.Float("low", 0);
  return (Generator(c).Uniform(type.shape, type.dtype) *
              (c.Float("high", 1) - low) +
          low)
      .As(type.dtype);
}

Result RandomNormal(NodeContext& c) {
  GRAFT_ASSIGN_OR_RETURN(const Type type, DrawnType(c));
  return (Generator(c).Normal(type.shape, type.dtype) * c.Float("scale", 1) +
          c.Float("mean", 0))
      .As(type.dtype);
}

Result Bernoulli(NodeContext& c) {
  GRAFT_ASSIGN_OR_RETURN(const Type type, DrawnType(c));
  const Formula chance = Formula::WideInput(c, 0);
  return (Generator(c).Uniform(type.shape, chance.dtype()) < chance)
      .As(type.dtype);
}

// Bisects the running sums for the number of those that a draw reaches.
Result Multinomial(NodeContext& c) {
  Builder& b = c.builder();
  GRAFT_ASSIGN_OR_RETURN(const DType dtype, ToDType(c.Int("dtype", 6)));
  const Formula logits = Formula::Input(c, 0).As(DType::kF64);
  if (c.rank(logits) != 2)
    return InvalidArgument("{} is not [batch, classes]",
                           ToString(logits.shape()));
  const Dim last = logits.extent(1) - 1;
  const Shape shape = {logits.extent(0), c.Int("sample_size", 1)};
  const Formula sums(c, b.Add(CumSum{1}, {b.Add(Softmax{1}, {logits})}));
  const Formula draw =
      Generator(c).Uniform(shape, DType::kF64) * sums.Part(1, last, 1);
  Formula passed(c, c.Filled({DType::kI64, shape}, 0));
  const int64_t most =
      std::max<int64_t>(last.Bounds(c.solver().ranges()).max, 0);
  for (auto stride = static_cast<int64_t>(std::bit_floor<uint64_t>(most));
       stride > 0; stride /= 2) {
    const Formula more = (passed + Dim(stride)).Apply(Fn::kMin, last + 1);
    passed = more.If(draw >= c.TakeAlong(sums, more - 1, 1), passed);
  }
  return passed.Apply(Fn::kMin, last).As(dtype);
}

// Before opset 12 there is no training mode.
Result Dropout(NodeContext& c) {
  Builder& b = c.builder();
  const Formula x = Formula::Input(c, 0);
  if (!c.has(2) || c.AsSize(c.input(2)) == Dim(0) ||
      c.AsSize(c.input(1)) == Dim(0)) {
    c.further_outputs() = {
        c.Filled({c.opset() < 10 ? x.dtype() : DType::kBool, x.shape()}, 1)};
    return x;
  }
  const Formula wide = Formula::WideInput(c, 0);
  const Formula ratio =
      (c.has(1) ? Formula::Input(c, 1).Reshaped({}).As(wide.dtype())
                : wide.Like(0.5))
          .If(b.ReshapeTo(c.input(2), {}), 0);
  const Formula kept = Generator(c).Uniform(x.shape(), wide.dtype()) >= ratio;
  c.further_outputs() = {kept};
  return (wide / (1 - ratio)).If(kept, 0).As(x.dtype());
}

}  // namespace

Lowerings RandomLowerings() {
  return {
      {"Bernoulli", {1, Bernoulli}},
      {"Dropout", {1, Dropout}},
      {"Multinomial", {1, Multinomial}},
      {"RandomNormal", {0, RandomNormal}},
      {"RandomNormalLike", {1, RandomNormal}},
      {"RandomUniform", {0, RandomUniform}},
      {"RandomUniformLike", {1, RandomUniform}},
  };
}

}  // namespace graft::onnx
