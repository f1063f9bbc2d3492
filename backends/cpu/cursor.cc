#include "graft/backends/cpu/cursor.h"

namespace graft::cpu {

Cursor::Cursor(const TensorRef& tensor)
    : tensor_{tensor.data, tensor.dtype, {1}, {0}} {
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    const int64_t extent = tensor.shape[axis];
    const int64_t stride = tensor.strides[axis];
    if (extent == 1) continue;
    if (tensor_.shape.back() != 1 &&
        tensor_.strides.back() != extent * stride) {
      tensor_.shape.push_back(1);
      tensor_.strides.push_back(0);
    }
    tensor_.shape.back() *= extent;
    tensor_.strides.back() = stride;
  }
  index_.resize(tensor_.shape.size());
}

void Cursor::Advance(int64_t count) {
  for (size_t axis = index_.size(); axis-- > 0; count = 1) {
    index_[axis] += count;
    offset_ += count * tensor_.strides[axis];
    if (index_[axis] < tensor_.shape[axis]) return;
    offset_ -= std::exchange(index_[axis], 0) * tensor_.strides[axis];
  }
}

}  // namespace graft::cpu
