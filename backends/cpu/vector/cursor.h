// Walks strided tensors in row-major order, a run of elements at a time.
#pragma once

#include <algorithm>
#include <array>
#include <span>
#include <utility>

#include "graft/backends/cpu/vector/vector.h"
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

// Of the types that kernels compute in.
template <class T>
inline constexpr DType kDTypeOf = std::is_same_v<T, float>      ? DType::kF32
                                  : std::is_same_v<T, double>   ? DType::kF64
                                  : std::is_same_v<T, int32_t>  ? DType::kI32
                                  : std::is_same_v<T, uint64_t> ? DType::kU64
                                                                : DType::kI64;

// It never allocates.
class Cursor {
 public:
  // Starts after `position` elements.
  explicit Cursor(const TensorRef& tensor, int64_t position = 0);

  // Elements left before the stride changes.
  int64_t run() const { return axes_[0].extent - axes_[0].index; }
  int64_t stride() const { return axes_[0].stride; }
  void* data() const { return data_ + offset_ * SizeOf(dtype_); }
  // By at most `run()`.
  void Advance(int64_t count) {
    for (int i = 0; i < rank_; ++i, count = 1) {
      Axis& axis = axes_[i];
      axis.index += count;
      offset_ += count * axis.stride;
      if (axis.index < axis.extent) return;
      offset_ -= std::exchange(axis.index, 0) * axis.stride;
    }
  }

  // If the next `count` elements are an array of T, returns it and moves on.
  template <class T>
  T* InPlace(int64_t count) {
    if (dtype_ != kDTypeOf<T> || stride() != 1 || run() < count) return nullptr;
    auto* array = static_cast<T*>(data());
    Advance(count);
    return array;
  }

  // Both move on by the size of the span.
  template <class T>
  void Read(std::span<T> to) {
    Transfer(to, [&](T* part, int64_t count) {
      if constexpr (std::is_same_v<T, float>) {
        Widen(dtype_, data(), stride(), count, part);
      } else if (dtype_ == kDTypeOf<T> && stride() == 1) {
        std::copy_n(static_cast<const T*>(data()), count, part);
      } else {
        LoadRun(dtype_, data(), stride(), count, part);
      }
    });
  }
  template <class T>
  void Write(std::span<T> from) {
    Transfer(from, [&](T* part, int64_t count) {
      if constexpr (std::is_same_v<T, float>) {
        Narrow(dtype_, data(), stride(), count, part);
      } else {
        StoreRun(dtype_, data(), stride(), count, part);
      }
    });
  }

 private:
  struct Axis {
    int64_t extent;
    int64_t stride;
    int64_t index;
  };

  template <class T, class Move>
  void Transfer(std::span<T> rest, Move move) {
    while (!rest.empty()) {
      const int64_t count = std::min(run(), std::ssize(rest));
      move(rest.data(), count);
      Advance(count);
      rest = rest.subspan(count);
    }
  }

  std::byte* data_;
  DType dtype_;
  int rank_ = 1;
  int64_t offset_ = 0;
  std::array<Axis, kMaxRank> axes_;  // Innermost first, neighbours merged.
};

// Calls `visit` with the type that `dtype` is computed in.
template <class Visit>
void VisitComputeType(DType dtype, Visit visit) {
  if (dtype == DType::kU64) return visit(uint64_t{});
  if (!IsFloat(dtype)) return visit(int64_t{});
  return dtype == DType::kF64 ? visit(double{}) : visit(float{});
}

}  // namespace graft::cpu
