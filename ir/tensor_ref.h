#pragma once

#include <cstddef>

#include "graft/ir/tensor.h"

namespace graft {

// A strided tensor in memory that someone else owns, on the host or a device.
// The default value stands for an absent tensor.
struct TensorRef {
  void* data = nullptr;
  DType dtype = DType::kF32;
  Extents shape;
  Extents strides;  // In elements.

  static TensorRef Dense(void* data, DType dtype, Extents shape);

  bool present() const { return data != nullptr || !shape.empty(); }
  int rank() const { return static_cast<int>(shape.size()); }
  int64_t size() const { return Product(shape); }
  Type type() const { return {dtype, Shape(shape.begin(), shape.end())}; }
  // The strides of axes of extent 1 mean nothing.
  bool is_dense() const {
    int64_t span = 1;
    for (int axis = rank(); axis-- > 0; span *= shape[axis]) {
      if (shape[axis] > 1 && strides[axis] != span) return false;
    }
    return true;
  }
  void* At(int64_t offset) const {
    return static_cast<std::byte*>(data) + offset * SizeOf(dtype);
  }
};

inline TensorRef TensorRef::Dense(void* data, DType dtype, Extents shape) {
  Extents strides(shape.size(), 1);
  for (size_t axis = shape.size(); axis-- > 1;)
    strides[axis - 1] = strides[axis] * shape[axis];
  return {data, dtype, std::move(shape), std::move(strides)};
}

}  // namespace graft
