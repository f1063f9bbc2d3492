#include "graft/backends/cpu/vector/cursor.h"

namespace graft::cpu {

Cursor::Cursor(const TensorRef& tensor, int64_t position)
    : data_(static_cast<std::byte*>(tensor.data)), dtype_(tensor.dtype) {
  axes_[0] = {1, 1, 0};
  for (int i = tensor.rank() - 1; i >= 0; --i) {
    const Axis outer{tensor.shape[i], tensor.strides[i], 0};
    Axis& inner = axes_[rank_ - 1];
    if (outer.extent == 1) continue;
    if (inner.extent == 1) {
      inner = outer;
    } else if (outer.stride == inner.extent * inner.stride) {
      inner.extent *= outer.extent;
    } else {
      axes_[rank_++] = outer;
    }
  }
  for (int i = 0; i < rank_ && position > 0; ++i) {
    Axis& axis = axes_[i];
    axis.index = position % axis.extent;
    offset_ += axis.index * axis.stride;
    position /= axis.extent;
  }
}

}  // namespace graft::cpu
