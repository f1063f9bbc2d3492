// ONNX's Fourier transforms, and the tables that go with them.
#include <cmath>
#include <numbers>

#include "graft/frontends/onnx/formula.h"

namespace graft::onnx {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;
// A transform of up to this length is one matrix product.
constexpr int64_t kShortTransform = 512;

struct Complex {
  Formula real;
  Formula imaginary;  // Invalid if it is zero.

  // Both parts under a linear map with real coefficients.
  Complex Map(const std::function<Formula(const Formula&)>& map) const {
    return {map(real), imaginary.valid() ? map(imaginary) : imaginary};
  }
  Complex Reshaped(const Shape& shape) const {
    return Map([&](const Formula& x) { return x.Reshaped(shape); });
  }
  Complex Resized(const Dim& length) const {
    return Map([&](const Formula& x) { return x.Resized(1, length); });
  }
  Complex Conjugate() const {
    return {real, imaginary.valid() ? imaginary.Apply(Fn::kNeg) : imaginary};
  }
  template <class Multiply>
  Complex Product(const Complex& other, const Multiply& multiply) const {
    const Complex first = {multiply(real, other.real),
                           multiply(real, other.imaginary)};
    if (!imaginary.valid()) return first;
    return {first.real - multiply(imaginary, other.imaginary),
            first.imaginary + multiply(imaginary, other.real)};
  }
  Complex operator*(const Complex& other) const {
    return Product(other, std::multiplies<Formula>());
  }
};

// The forward transform of each row of a matrix.
class Fourier {
 public:
  explicit Fourier(NodeContext& c) : c_(c) {}

  // The first `bins` frequencies. A real signal has a real bin at 0 and perhaps
  // at half the length. Those are turned by less than a rounding error, so that
  // a negative one has the phase pi, as in PyTorch: its exports of atan2 give
  // -pi unless the imaginary part is above zero.
  Complex Transform(const Complex& x, const Dim& bins) {
    constexpr double kTurnedBy = -0x1p-60;
    Complex y = ByBestMethod(x, bins);
    if (x.imaginary.valid()) return y;
    const Formula rest = Formula::Count(c_, bins) * 2 % x.real.extent(1);
    y.imaginary = y.imaginary.If(rest > 0, y.real * kTurnedBy);
    return y;
  }

 private:
  Complex ByBestMethod(const Complex& x, const Dim& bins) {
    const Dim length = x.real.extent(1);
    if (ProveLessEqual(length, kShortTransform, c_.solver().ranges()))
      return Direct(x, bins);
    const std::optional<Shape> factors = ShortFactors(length);
    return (factors ? Factored(x, *factors) : Chirped(x)).Resized(bins);
  }

  // Of a constant that has only short ones. The first is near its square root.
  static std::optional<Shape> ShortFactors(const Dim& length) {
    if (!length.is_constant()) return std::nullopt;
    Shape factors;
    int64_t rest = length.offset();
    while (rest > kShortTransform) {
      int64_t factor =
          std::min(kShortTransform, static_cast<int64_t>(std::sqrt(rest)));
      while (rest % factor != 0) --factor;
      if (factor == 1) return std::nullopt;
      factors.emplace_back(factor);
      rest /= factor;
    }
    factors.emplace_back(rest);
    return factors;
  }

  // exp(-2 pi i * steps / count).
  static Complex Roots(const Formula& steps, const Dim& count) {
    const Formula angle = (steps % count).As(DType::kF64) / count * -kTurn;
    return {angle.Apply(Fn::kCos), angle.Apply(Fn::kSin)};
  }

  Formula Products(const Shape& table) {
    return Formula::Along(c_, table, 0) * Formula::Along(c_, table, 1);
  }

  Complex Direct(const Complex& x, const Dim& bins) {
    const Dim length = x.real.extent(1);
    const Formula steps = Products({length, bins}) % length;
    const Complex matrix =
        Roots(Formula::Count(c_, length), length).Map([&](const Formula& all) {
          return all.At(0, steps);
        });
    return x.Product(matrix, std::mem_fn(&Formula::Times));
  }

  // Cooley and Tukey's method, with a matrix product for each factor.
  Complex Factored(const Complex& x, const Shape& factors) {
    const Dim& first = factors[0];
    if (factors.size() == 1) return Direct(x, first);
    const Shape others(factors.begin() + 1, factors.end());
    const Dim rows = x.real.extent(0);
    const Dim rest = ElementCount(others);
    const auto turned = [&](const Complex& y, const Dim& down,
                            const Dim& across, const Shape& shape) {
      return y.Map([&](const Formula& part) {
        return part.Reshaped({rows, down, across}).Moved(1, 2).Reshaped(shape);
      });
    };
    const Complex coarse =
        Direct(turned(x, first, rest, {rows * rest, first}), first)
            .Reshaped({rows, rest, first}) *
        Roots(Products({rest, first}), first * rest);
    const Complex fine =
        Factored(turned(coarse, rest, first, {rows * first, rest}), others);
    return turned(fine, first, rest, {rows, first * rest});
  }

  // Short factors, whose product is between `least` and about twice that.
  static Shape FactorsCovering(const Dim& least) {
    constexpr int64_t kRadix = 64;
    const auto blocks = [&](int64_t size) {
      return FloorDiv(least + size - 1, size);
    };
    return {kRadix, Min(blocks(kRadix), kRadix), blocks(kRadix * kRadix)};
  }

  // Bluestein's method: any length is a circular convolution of a longer one.
  Complex Chirped(const Complex& x) {
    const Dim length = x.real.extent(1);
    c_.solver().AssumePositive(length);
    const Shape factors = FactorsCovering(length * 2);
    const Dim longer = ElementCount(factors);
    const auto chirp = [&](const Formula& at) {
      return Roots(at * at, length * 2);
    };
    const Complex weights = chirp(Formula::Count(c_, length));
    const Formula at = Formula::Along(c_, {1, longer}, 1);
    const Complex filter = chirp(at.Apply(Fn::kMin, longer - at)).Conjugate();
    const Complex spectrum = Factored((x * weights).Resized(longer), factors) *
                             Factored(filter, factors);
    return Factored(spectrum.Conjugate(), factors)
               .Resized(length)
               .Conjugate()
               .Map([&](const Formula& part) { return part / longer; }) *
           weights;
  }

  NodeContext& c_;
};

// Transforms work in f64, since their weak bins are differences of large terms.
Formula Exact(NodeContext& c, size_t input) {
  return Formula::Input(c, input).As(DType::kF64);
}

// Input 0, whose last axis holds the real part and perhaps the imaginary one.
absl::StatusOr<Complex> ComplexInput(NodeContext& c) {
  const Formula x = Exact(c, 0);
  const int64_t last = c.rank(x) - 1;
  if (last < 1 || (x.extent(last) != 1 && x.extent(last) != 2)) {
    return InvalidArgument("the last extent of {} is not 1 or 2",
                           ToString(x.shape()));
  }
  return Complex{x.Entry(last, 0),
                 x.extent(last) == 2 ? x.Entry(last, 1) : x.Like(Value{})};
}

Value ComplexOutput(NodeContext& c, const Complex& y) {
  const int64_t last = c.rank(y.real);
  std::vector<Value> parts = {c.WithAxis(y.real, last)};
  if (y.imaginary.valid()) parts.push_back(c.WithAxis(y.imaginary, last));
  return c.builder().CastTo(c.Join(parts, last), c.dtype(c.input(0)));
}

// The whole spectrum of a real signal, from its first half.
Complex WholeSpectrum(NodeContext& c, const Complex& half, const Dim& length) {
  const Formula at = Formula::Count(c, length);
  const Formula mirror = length - at;
  Complex whole =
      half.Resized(FloorDiv(length, 2) + 1).Map([&](const Formula& part) {
        return part.At(1, at.Apply(Fn::kMin, mirror));
      });
  if (whole.imaginary.valid()) {
    whole.imaginary =
        whole.imaginary.If(at <= mirror, whole.Conjugate().imaginary);
  }
  return whole;
}

Complex TransformRows(NodeContext& c, const Complex& x, const Dim& length) {
  Fourier fourier(c);
  const bool half = c.Flag("onesided");
  if (!c.Flag("inverse")) {
    return fourier.Transform(x.Resized(length),
                             half ? FloorDiv(length, 2) + 1 : length);
  }
  const Complex spectrum =
      half ? WholeSpectrum(c, x, length) : x.Resized(length);
  Complex y = fourier.Transform(spectrum.Conjugate(), length)
                  .Conjugate()
                  .Map([&](const Formula& part) { return part / length; });
  if (half) y.imaginary = y.real.Like(Value{});
  return y;
}

Result Dft(NodeContext& c) {
  GRAFT_ASSIGN_OR_RETURN(Complex x, ComplexInput(c));
  const int64_t last = c.rank(x.real) - 1;
  GRAFT_ASSIGN_OR_RETURN(
      const Extents given,
      c.has(2) ? c.Ints(2) : Extents{c.Int("axis", c.opset() < 20 ? 1 : -2)});
  GRAFT_ASSIGN_OR_RETURN(const Extents axes, ToAxes(given, last + 2));
  if (axes.size() != 1 || axes[0] > last)
    return InvalidArgument("needs one axis, which is not the last");
  x = x.Map([&](const Formula& part) { return part.Moved(axes[0], last); });
  Shape shape = x.real.shape();
  Dim length = c.Flag("inverse") && c.Flag("onesided") ? shape[last] * 2 - 2
                                                       : shape[last];
  if (c.has(1)) {
    GRAFT_ASSIGN_OR_RETURN(length, c.OneSize(1, Signs::kNotNegative));
  }
  const Complex y = TransformRows(
      c,
      x.Reshaped({ElementCount({shape.begin(), shape.end() - 1}), shape[last]}),
      length);
  shape[last] = y.real.extent(1);
  return ComplexOutput(c, y.Reshaped(shape).Map([&](const Formula& part) {
    return part.Moved(last, axes[0]);
  }));
}

Result Stft(NodeContext& c) {
  // PyTorch's exporters leave out the last axis of a real signal.
  GRAFT_ASSIGN_OR_RETURN(const Complex x,
                         c.rank(c.input(0)) == 2
                             ? Complex({Exact(c, 0), Formula(c, Value{})})
                             : ComplexInput(c));
  if (c.rank(x.real) != 2)
    return InvalidArgument("the signal is not [batch, length, 1 or 2]");
  GRAFT_ASSIGN_OR_RETURN(const Dim hop, c.OneSize(1, Signs::kNotNegative));
  Dim length = c.has(2) ? c.extent(c.input(2), 0) : x.real.extent(1);
  if (c.has(3)) {
    GRAFT_ASSIGN_OR_RETURN(length, c.OneSize(3, Signs::kNotNegative));
  }
  if (ProveLessEqual(Min(hop, length), 0, c.solver().ranges())) {
    return InvalidArgument("frames of {} cannot be {} apart", length.ToString(),
                           hop.ToString());
  }
  c.solver().AssumePositive(hop);
  const Shape grid = {FloorDiv(x.real.extent(1) - length, hop) + 1, length};
  c.solver().AssumePositive(grid[0]);
  const Formula places =
      Formula::Along(c, grid, 0) * hop + Formula::Along(c, grid, 1);
  const Dim batch = x.real.extent(0);
  const Complex frames = x.Map([&](const Formula& part) {
    const Formula cut = part.At(1, places).Reshaped({batch * grid[0], length});
    return c.has(2) ? cut * c.Expect(Exact(c, 2), {length}, "the window") : cut;
  });
  const Dim bins = c.Int("onesided", 1) != 0 ? FloorDiv(length, 2) + 1 : length;
  return ComplexOutput(
      c, Fourier(c).Transform(frames, bins).Reshaped({batch, grid[0], bins}));
}

Result AsRequestedTable(NodeContext& c, const Formula& table) {
  GRAFT_ASSIGN_OR_RETURN(const DType dtype,
                         ToDType(c.Int("output_datatype", 1)));
  return table.As(dtype);
}

// The sum of the cosines of 0, 1, ... turns over the window, with these
// weights.
Result CosineWindow(NodeContext& c, const std::vector<double>& weights) {
  GRAFT_ASSIGN_OR_RETURN(const Dim size, c.OneSize(0, Signs::kNotNegative));
  const Formula angle = Formula::Count(c, size).As(DType::kF64) * kTurn /
                        (c.Int("periodic", 1) != 0 ? size : size - 1);
  Formula sum = angle.Like(weights[0]);
  for (size_t i = 1; i < weights.size(); ++i)
    sum = sum + (angle * static_cast<double>(i)).Apply(Fn::kCos) * weights[i];
  return AsRequestedTable(c, sum);
}

Result HammingWindow(NodeContext& c) {
  if (c.opset() < 29) return CosineWindow(c, {25.0 / 46, -21.0 / 46});
  return CosineWindow(c, {c.Float("alpha", 0.54), -c.Float("beta", 0.46)});
}

// Triangles, whose corners are evenly spaced in mels and then rounded to bins.
Result MelWeightMatrix(NodeContext& c) {
  constexpr double kKneeHertz = 700;
  GRAFT_ASSIGN_OR_RETURN(const Dim bands, c.OneSize(0, Signs::kNotNegative));
  GRAFT_ASSIGN_OR_RETURN(const Dim length, c.OneSize(1, Signs::kNotNegative));
  const auto number = [&](size_t input) {
    return Exact(c, input).Reshaped({});
  };
  const Formula low(c, c.Log1p(number(3) / kKneeHertz));
  const Formula high(c, c.Log1p(number(4) / kKneeHertz));
  const Formula mels = Formula::Count(c, bands + 2).As(DType::kF64) *
                           ((high - low) / (bands + 2)) +
                       low;
  const Formula corners =
      (mels.Apply(Fn::kExpm1) * kKneeHertz * (length + 1) / number(2))
          .Apply(Fn::kFloor);
  const Formula left = corners.Part(0, 0, bands);
  const Formula peak = corners.Part(0, 1, bands);
  const Formula right = corners.Part(0, 2, bands);
  const Formula bin =
      Formula::Along(c, {FloorDiv(length, 2) + 1, 1}, 0).As(DType::kF64);
  const Formula slope = ((bin - left) / (peak - left))
                            .If(bin < peak, (right - bin) / (right - peak));
  return AsRequestedTable(
      c, slope.Apply(Fn::kMax, 0).If(bin.Apply(Fn::kNe, peak), 1));
}

}  // namespace

Lowerings SignalLowerings() {
  return {
      {"BlackmanWindow",
       {1, [](NodeContext& c) { return CosineWindow(c, {0.42, -0.5, 0.08}); }}},
      {"DFT", {1, Dft}},
      {"HammingWindow", {1, HammingWindow}},
      {"HannWindow",
       {1, [](NodeContext& c) { return CosineWindow(c, {0.5, -0.5}); }}},
      {"MelWeightMatrix", {5, MelWeightMatrix}},
      {"STFT", {2, Stft}},
  };
}

}  // namespace graft::onnx
