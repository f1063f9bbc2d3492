#include "graft/runtime/bound_layout.h"

#include <algorithm>
#include <numeric>

#include "graft/backends/device.h"

namespace graft {
namespace {

int64_t Misalignment(const TensorRef& tensor) {
  return static_cast<int64_t>(reinterpret_cast<uintptr_t>(tensor.data) %
                              kBoundAlignment) /
         SizeOf(tensor.dtype);
}

}  // namespace

BoundLayout::BoundLayout(const TensorRef& tensor, std::string prefix)
    : offset_(Misalignment(tensor)), prefix_(std::move(prefix)) {
  if (tensor.is_dense()) return;
  axes_.resize(tensor.shape.size());
  order_.resize(axes_.size());
  std::iota(order_.rbegin(), order_.rend(), 0);
  std::ranges::stable_sort(order_, {}, [&](int axis) {
    return std::pair(std::abs(tensor.strides[axis]), tensor.shape[axis] > 1);
  });
  int inner = -1;
  for (const int axis : order_) {
    const int64_t stride = tensor.strides[axis];
    if (stride == 0) continue;
    if (inner >= 0 && stride == tensor.strides[inner] * tensor.shape[inner]) {
      axes_[axis].spans = inner;
    } else if (std::abs(stride) == 1 ||
               (prefix_.empty() && tensor.shape[axis] > 1)) {
      axes_[axis].factor = stride;
    } else if (tensor.shape[axis] > 1) {
      // Kernels may rely on the alignment that it has now.
      const int64_t unit =
          std::gcd(stride, kBoundAlignment / SizeOf(tensor.dtype));
      axes_[axis] = {.factor = stride < 0 ? -unit : unit, .free = true};
    } else {
      continue;
    }
    inner = axis;
  }
}

std::string BoundLayout::SymbolOf(size_t axis) const {
  return prefix_ + std::to_string(axis);
}

bool BoundLayout::Fits(const TensorRef& tensor, SymbolValues& sizes) const {
  const bool empty = tensor.size() == 0;
  if (!empty && Misalignment(tensor) != offset_) return false;
  if (axes_.empty()) return empty || tensor.is_dense();
  Extents strides(axes_.size());
  for (const int axis : order_) {
    const auto& [spans, factor, free] = axes_[axis];
    const bool matters = !empty && tensor.shape[axis] > 1;
    strides[axis] = spans < 0 ? factor : strides[spans] * tensor.shape[spans];
    if (free) {
      const int64_t multiple = tensor.strides[axis] / factor;
      sizes[SymbolOf(axis)] = std::clamp<int64_t>(multiple, 1, kMaxSymbolValue);
      strides[axis] *= sizes[SymbolOf(axis)];
    }
    if (matters && strides[axis] != tensor.strides[axis]) return false;
  }
  return true;
}

void* BoundLayout::BaseOf(const TensorRef& tensor) const {
  return tensor.size() == 0 ? nullptr : tensor.At(-offset_);
}

Placement BoundLayout::Place(int buffer, const Shape& shape) const {
  Placement placement{buffer, offset_, Shape(axes_.size())};
  for (const int axis : order_) {
    const auto& [spans, factor, free] = axes_[axis];
    placement.strides[axis] =
        spans >= 0 ? placement.strides[spans] * shape[spans]
                   : Dim(factor) * (free ? Dim::Symbol(SymbolOf(axis)) : 1);
  }
  return placement;
}

}  // namespace graft
