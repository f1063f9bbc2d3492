// Walks strided tensors in row-major order, a run of elements at a time.
#pragma once

#include <algorithm>
#include <span>

#include "graft/backends/tensor_ref.h"
#include "graft/ir/storage.h"

namespace graft::cpu {

// Reads `count` elements that are `stride` apart, as T.
template <class T>
void LoadRun(DType dtype, const void* data, int64_t stride, int64_t count,
             T* to) {
  VisitStorage(dtype, [&]<class S>(S) {
    for (int64_t i = 0; i < count; ++i)
      to[i] = Convert<T>(static_cast<const S*>(data)[i * stride]);
  });
}

template <class T>
void StoreRun(DType dtype, void* data, int64_t stride, int64_t count,
              const T* from) {
  VisitStorage(dtype, [&]<class S>(S) {
    for (int64_t i = 0; i < count; ++i)
      static_cast<S*>(data)[i * stride] = Convert<S>(from[i]);
  });
}

class Cursor {
 public:
  explicit Cursor(const TensorRef& tensor);

  // Elements left before the stride changes.
  int64_t run() const { return tensor_.shape.back() - index_.back(); }
  int64_t stride() const { return tensor_.strides.back(); }
  void* data() const { return tensor_.At(offset_); }
  // By at most `run()`.
  void Advance(int64_t count);

  // Both move on by the size of the span.
  template <class T>
  void Read(std::span<T> to) {
    Transfer(to, [&](T* part, int64_t count) {
      LoadRun(tensor_.dtype, data(), stride(), count, part);
    });
  }
  template <class T>
  void Write(std::span<T> from) {
    Transfer(from, [&](T* part, int64_t count) {
      StoreRun(tensor_.dtype, data(), stride(), count, part);
    });
  }

 private:
  template <class T, class Move>
  void Transfer(std::span<T> rest, Move move) {
    while (!rest.empty()) {
      const int64_t count = std::min(run(), std::ssize(rest));
      move(rest.data(), count);
      Advance(count);
      rest = rest.subspan(count);
    }
  }

  TensorRef tensor_;  // With neighbouring axes merged.
  Extents index_;
  int64_t offset_ = 0;
};

// Calls `visit` with the type that `dtype` is computed in.
template <class Visit>
void VisitComputeType(DType dtype, Visit visit) {
  if (!IsFloat(dtype)) return visit(int64_t{});
  return dtype == DType::kF64 ? visit(double{}) : visit(float{});
}

}  // namespace graft::cpu
