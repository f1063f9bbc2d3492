#include "graft/frontends/quantised/field.h"

#include <bit>
#include <cmath>

#include "graft/ir/dequantize.h"
#include "graft/ir/storage.h"
#include "graft/ir/support/arithmetic.h"
#include "graft/ir/support/status.h"

namespace graft::quantised {
namespace {

// It has no infinity, and NaN in the place of -0.
float FromFnuz(unsigned code, int mantissa_bits) {
  if (code == 0x80) return std::nanf("");
  const int exponent = static_cast<int>((code & 0x7f) >> mantissa_bits);
  const unsigned leading = exponent == 0 ? 0 : 1U << mantissa_bits;
  const float size = std::ldexp(
      static_cast<float>(leading + code % (1U << mantissa_bits)),
      std::max(exponent, 1) - (1 << (6 - mantissa_bits)) - mantissa_bits);
  return code < 0x80 ? size : -size;
}

}  // namespace

NumberType NumberType::Of(DType dtype) {
  return {IsFloat(dtype)      ? Kind::kFloat
          : IsUnsigned(dtype) ? Kind::kUnsigned
                              : Kind::kSigned,
          TraitsOf(dtype).bits, dtype};
}

DType NumberType::Holder() const {
  if (is_integer()) return kind == Kind::kSigned ? DType::kI8 : DType::kU8;
  return kind == Kind::kFloat  ? dtype
         : kind == Kind::kE8M0 ? DType::kBF16
                               : DType::kF16;
}

float NumberType::Read(const uint8_t* bytes, int64_t bit) const {
  if (kind == Kind::kFloat) return LoadAs<float>(dtype, bytes + bit / 8, 0);
  const unsigned code = ReadBits(bytes, bit, bits);
  switch (kind) {
    case Kind::kSigned:
      return static_cast<float>(static_cast<int>(code) -
                                static_cast<int>(code >> (bits - 1) << bits));
    case Kind::kE2M1:
      return ValueOfCode(Codebook::kE2M1, code);
    case Kind::kE8M0:
      return code == 255 ? std::nanf("")
                         : std::ldexp(1.0F, static_cast<int>(code) - 127);
    case Kind::kE5M2:
      return static_cast<float>(
          std::bit_cast<Float16>(static_cast<uint16_t>(code << 8)));
    case Kind::kE4M3Fnuz:
      return FromFnuz(code, 3);
    case Kind::kE5M2Fnuz:
      return FromFnuz(code, 2);
    default:
      return static_cast<float>(code);
  }
}

Field Field::Dense(Tensor data, NumberType type, const Extents& shape,
                   const Extents& blocks, bool aligned) {
  Field field{std::move(data), type, std::vector<Axis>(shape.size())};
  // It saturates, and then covers nothing.
  constexpr int64_t kMostBits = int64_t{1} << 60;
  int64_t stride = type.bits;
  for (size_t axis = shape.size(); axis-- > 0;) {
    if (shape[axis] != 1)
      field.axes[axis] = {stride, blocks.empty() ? 1 : blocks[axis]};
    stride = shape[axis] > kMostBits / std::max<int64_t>(stride, 1)
                 ? kMostBits
                 : stride * shape[axis];
    if (aligned) stride = RoundUp(stride, 8);
  }
  return field;
}

Field Field::Of(const Tensor& data, const Extents& blocks) {
  return Dense(data, NumberType::Of(data.dtype()), data.shape(), blocks);
}

Field Field::Transposed() const {
  Field field = *this;
  std::swap(field.axes.back(), field.axes.end()[-2]);
  return field;
}

bool Field::Covers(const Extents& shape) const {
  if (axes.size() != shape.size()) return false;
  Dim end = type.bits;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (axes[axis].block < 1 || axes[axis].stride < 0) return false;
    end = end + Dim(std::max<int64_t>(shape[axis] - 1, 0) / axes[axis].block) *
                    axes[axis].stride;
  }
  return std::ranges::count(shape, 0) > 0 ||
         (end.valid() && end.offset() <= 8 * data.byte_size());
}

std::string Field::Key() const {
  std::string key = fmt::format("{} {} {}", data.identity(),
                                static_cast<int>(type.kind), type.bits);
  for (const Axis& axis : axes)
    key += fmt::format(" {}/{}", axis.stride, axis.block);
  return key + ";";
}

Tensor Widened(const Field& field, const Extents& shape) {
  Tensor result(field.type.Holder(), shape);
  const auto* bytes = static_cast<const uint8_t*>(field.data.data());
  Extents index(shape.size());
  for (int64_t i = 0; i < result.size(); ++i, NextIndex(index, shape)) {
    int64_t bit = 0;
    for (size_t axis = 0; axis < shape.size(); ++axis)
      bit += index[axis] / field.axes[axis].block * field.axes[axis].stride;
    result.SetDouble(i, field.type.Read(bytes, bit));
  }
  return result;
}

}  // namespace graft::quantised
