// Dense row-major tensors, as the host sees them.
#pragma once

#include <absl/status/statusor.h>

#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "graft/ir/type.h"

namespace graft {

using Extents = std::vector<int64_t>;

struct Magnitudes {
  double largest_finite = 0;
  bool all_finite = true;
};

class Quantised;  // ir/quantised.h

// Copies share their elements, so fill a tensor before handing it on.
class Tensor {
 public:
  // An f32 tensor of shape [0].
  Tensor() = default;
  // Filled with zeros.
  Tensor(DType dtype, Extents shape);

  // `values` holds one value for each element, or one for all.
  static Tensor FromDoubles(DType dtype, Extents shape,
                            const std::vector<double>& values);
  static Tensor FromInts(DType dtype, Extents shape,
                         const std::vector<int64_t>& values);
  // A read-only tensor over `bytes`, which `owner` keeps alive. Checks the
  // shape against the size. Copies the bytes if they are not aligned.
  static absl::StatusOr<Tensor> FromBytes(DType dtype, Extents shape,
                                          std::string_view bytes,
                                          std::shared_ptr<const void> owner);
  // Fills `to` with whole elements, from byte `offset` on. Any thread may call.
  using Fetch = std::function<void(int64_t offset, std::span<char> to)>;
  // A read-only tensor that takes no memory until its elements are looked at.
  // It then fetches all `byte_size` bytes, once, and lets go of `fetch`.
  static absl::StatusOr<Tensor> Deferred(DType dtype, Extents shape,
                                         int64_t byte_size, Fetch fetch);

  // A deferred tensor whose elements come all at once, as those of the tensor
  // that `make` gives, which may be asked again. With `quantised`, they are
  // what its codes stand for.
  static Tensor Lazy(DType dtype, Extents shape, std::function<Tensor()> make,
                     std::shared_ptr<const Quantised> quantised = nullptr);
  // Null for any other tensor.
  const Quantised* quantised() const;

  // Where a deferred tensor's elements already lie on a GPU.
  struct Residence {
    int gpu = 0;
    void* address = nullptr;
    std::shared_ptr<const void> owner;
  };
  static absl::StatusOr<Tensor> Resident(DType dtype, Extents shape,
                                         Residence residence, Fetch fetch);
  // Null for any other tensor.
  const Residence* residence() const;

  DType dtype() const { return dtype_; }
  const Extents& shape() const { return shape_; }
  Type type() const { return {dtype_, Shape(shape_.begin(), shape_.end())}; }
  int64_t size() const { return size_; }
  int64_t byte_size() const { return size_ * SizeOf(dtype_); }
  const void* data() const { return deferred_ == nullptr ? data_ : Fetched(); }
  // The same for tensors that share their elements. It fetches nothing.
  const void* identity() const {
    return deferred_ == nullptr ? data_ : deferred_;
  }
  // Null for a read-only tensor.
  void* mutable_data() { return mutable_data_; }
  std::string_view bytes() const {
    return {static_cast<const char*>(data()), static_cast<size_t>(byte_size())};
  }

  double GetDouble(int64_t index) const;
  int64_t GetInt(int64_t index) const;
  void SetDouble(int64_t index, double value);
  void SetInt(int64_t index, int64_t value);
  std::vector<double> ToDoubles() const;
  Tensor Cast(DType dtype) const;
  // These leave a deferred tensor unfetched. The first two give another.
  Tensor CastLater(DType dtype) const;
  // The same bytes. Those of a deferred tensor are fetched for the copy alone.
  Tensor CopyLater(DType dtype, Extents shape) const;
  // Copies elements out, from byte `offset` on. A lazy tensor is made for that.
  void Peek(int64_t offset, std::span<char> to) const;
  // Whether it is lazy, and has not been made.
  bool is_unmade() const;
  // Its elements, which such a tensor makes for the result alone.
  Tensor MadeAfresh() const;
  Magnitudes Measure() const;
  double LargestFinite() const { return Measure().largest_finite; }

  // Same type and same bits.
  bool operator==(const Tensor& other) const;

 private:
  class Source;

  const void* Fetched() const;

  DType dtype_ = DType::kF32;
  Extents shape_ = {0};
  int64_t size_ = 0;
  std::shared_ptr<const void> owner_;
  const void* data_ = nullptr;
  void* mutable_data_ = nullptr;
  Source* deferred_ = nullptr;  // In place of `data_`.
};

using TensorMap = std::map<std::string, Tensor>;

int64_t Product(std::span<const int64_t> extents);

// Steps `index` through `shape` in row-major order; false after the last.
bool NextIndex(std::span<int64_t> index, std::span<const int64_t> shape);

// Makes a tensor in place of one that a model keeps in another file.
using StandIn = std::function<absl::StatusOr<Tensor>(DType, const Extents&)>;

}  // namespace graft
