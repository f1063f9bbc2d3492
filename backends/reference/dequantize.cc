#include "graft/backends/reference/dequantize.h"

#include <cmath>

namespace graft::reference {
namespace {

// Of a sign, an exponent and a mantissa.
double SmallFloat(int code, int exponent_bits, int mantissa_bits) {
  const int mantissa = code % (1 << mantissa_bits);
  const int exponent = (code >> mantissa_bits) % (1 << exponent_bits);
  const int bias = (1 << (exponent_bits - 1)) - 1;
  const double size =
      std::ldexp(mantissa + (exponent == 0 ? 0 : 1 << mantissa_bits),
                 std::max(exponent, 1) - bias - mantissa_bits);
  return code >> (exponent_bits + mantissa_bits) == 0 ? size : -size;
}

double Meaning(Codebook codebook, int code) {
  if (codebook == Codebook::kE2M1) return SmallFloat(code, 2, 1);
  if (codebook == Codebook::kE4M3)
    return code % 128 == 127 ? std::nan("") : SmallFloat(code, 4, 3);
  return ValueOfCode(codebook, code);
}

}  // namespace

double Dequantized(const Dequantize& op, std::span<const Array> operands,
                   int64_t flat) {
  const Array& codes = operands[0];
  const auto own = codes.shape.end() - kCodeAxes;
  const int64_t bits = own[2];
  const int64_t width = own[3];
  const int64_t k = flat % op.depth;
  const int64_t row = flat / op.depth % op.rows;
  const int64_t panel = flat / op.depth / op.rows * own[0] + row / width;
  const auto plane = [&](int64_t first_line, int64_t its_bits) {
    const int64_t bit = k % 32 / 4 * its_bits;
    const int64_t line =
        (panel * own[1] + k / 32) * bits + first_line + bit / 8;
    const double byte = codes.values[(line * width + row % width) * 4 + k % 4];
    return (static_cast<int>(byte) >> bit % 8) % (1 << its_bits);
  };
  const int low = LowBits(static_cast<int>(bits));
  const int code =
      plane(0, low) + (bits > low ? plane(low, bits - low) << low : 0);
  const auto number = [&](GroupInput input, double otherwise) {
    const Array* array = op.Find(input, operands);
    if (array == nullptr) return otherwise;
    const int64_t group = panel * array->shape.end()[-2] + k / op.SpanOf(input);
    return array->values[group * width + row % width];
  };
  using enum GroupInput;
  return (Meaning(op.codebook, code) - static_cast<double>(op.zero) -
          number(kZeros, 0)) *
             number(kScales, 1) * number(kOuterScales, 1) -
         number(kMinima, 0) * number(kOuterMinima, 1);
}

}  // namespace graft::reference
