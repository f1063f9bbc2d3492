// Numbers of any width, at strides of bits within a tensor's bytes.
#pragma once

#include <string>
#include <vector>

#include "graft/ir/tensor.h"

namespace graft::quantised {

struct NumberType {
  enum class Kind : uint8_t {
    kUnsigned,
    kSigned,
    kE2M1,
    kE8M0,  // A power of two.
    kE5M2,
    kE4M3Fnuz,
    kE5M2Fnuz,
    kFloat,  // Of `dtype`.
  };

  Kind kind = Kind::kUnsigned;
  int bits = 8;
  DType dtype = DType::kF32;

  static NumberType Of(DType dtype);
  static NumberType Unsigned(int64_t bits) {
    return {Kind::kUnsigned, static_cast<int>(bits)};
  }

  bool is_integer() const { return kind <= Kind::kSigned; }
  // The narrowest type that holds each number.
  DType Holder() const;
  // Low bits come first. An integer has at most 8 bits.
  float Read(const uint8_t* bytes, int64_t bit) const;
};

inline unsigned ReadBits(const uint8_t* bytes, int64_t bit, int count) {
  unsigned word = bytes[bit / 8];
  if (bit % 8 + count > 8) word |= unsigned{bytes[bit / 8 + 1]} << 8;
  return word >> bit % 8 & ((1U << count) - 1);
}

struct Field {
  // Index i is at bit i / block * stride.
  struct Axis {
    int64_t stride = 0;
    int64_t block = 1;
  };

  Tensor data;
  NumberType type;
  std::vector<Axis> axes;

  // Numbers of this shape in row-major order, each of which serves `blocks`
  // indices. With `aligned`, each row starts at a whole byte.
  static Field Dense(Tensor data, NumberType type, const Extents& shape,
                     const Extents& blocks = {}, bool aligned = false);
  // A tensor's own elements.
  static Field Of(const Tensor& data, const Extents& blocks = {});

  // With the last two axes swapped.
  Field Transposed() const;
  // Whether it has a number for each element of that shape.
  bool Covers(const Extents& shape) const;
  std::string Key() const;
};

// All numbers of a field with this shape, as its holder. They are read now.
Tensor Widened(const Field& field, const Extents& shape);

}  // namespace graft::quantised
