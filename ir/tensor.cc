#include "graft/ir/tensor.h"

#include <cstring>
#include <utility>

#include "graft/ir/storage.h"
#include "graft/ir/support/file.h"
#include "graft/ir/support/status.h"

namespace graft {

int64_t Product(std::span<const int64_t> extents) {
  int64_t product = 1;
  for (const int64_t extent : extents) product *= extent;
  return product;
}

bool NextIndex(std::span<int64_t> index, std::span<const int64_t> shape) {
  for (size_t axis = index.size(); axis-- > 0;) {
    if (++index[axis] < shape[axis]) return true;
    index[axis] = 0;
  }
  return false;
}

Tensor::Tensor(DType dtype, Extents shape)
    : dtype_(dtype), shape_(std::move(shape)), size_(Product(shape_)) {
  auto words = std::make_shared<std::vector<uint64_t>>(byte_size() / 8 + 1);
  data_ = mutable_data_ = words->data();
  owner_ = std::move(words);
}

Tensor Tensor::FromDoubles(DType dtype, Extents shape,
                           const std::vector<double>& values) {
  Tensor tensor(dtype, std::move(shape));
  for (int64_t i = 0; i < tensor.size(); ++i)
    tensor.SetDouble(i, values.at(values.size() == 1 ? 0 : i));
  return tensor;
}

Tensor Tensor::FromInts(DType dtype, Extents shape,
                        const std::vector<int64_t>& values) {
  Tensor tensor(dtype, std::move(shape));
  for (int64_t i = 0; i < tensor.size(); ++i)
    tensor.SetInt(i, values.at(values.size() == 1 ? 0 : i));
  return tensor;
}

absl::StatusOr<Tensor> Tensor::FromBytes(DType dtype, Extents shape,
                                         std::string_view bytes,
                                         std::shared_ptr<const void> owner) {
  const Type type{dtype, Shape(shape.begin(), shape.end())};
  if (type.rank() > kMaxRank) {
    return InvalidArgument("rank {} is above the limit of {}", type.rank(),
                           kMaxRank);
  }
  Dim span = SizeOf(dtype);
  for (const int64_t extent : shape) {
    if (extent < 0)
      return InvalidArgument("{} has a negative extent", type.ToString());
    span = span * std::max<int64_t>(extent, 1);
  }
  if (!span.valid()) return InvalidArgument("{} is too large", type.ToString());
  const int64_t needed = Product(shape) * SizeOf(dtype);
  if (std::cmp_not_equal(needed, bytes.size())) {
    return InvalidArgument("{} needs {} bytes, but has {}", type.ToString(),
                           needed, bytes.size());
  }
  Tensor tensor;
  if (reinterpret_cast<uintptr_t>(bytes.data()) % SizeOf(dtype) != 0) {
    tensor = Tensor(dtype, std::move(shape));
    std::memcpy(std::exchange(tensor.mutable_data_, nullptr), bytes.data(),
                bytes.size());
    ReleasePages(owner, bytes);
    return tensor;
  }
  tensor.dtype_ = dtype;
  tensor.size_ = Product(shape);
  tensor.shape_ = std::move(shape);
  tensor.owner_ = std::move(owner);
  tensor.data_ = bytes.data();
  return tensor;
}

double Tensor::GetDouble(int64_t index) const {
  return LoadAs<double>(dtype_, data_, index);
}

int64_t Tensor::GetInt(int64_t index) const {
  return LoadAs<int64_t>(dtype_, data_, index);
}

void Tensor::SetDouble(int64_t index, double value) {
  StoreAs(dtype_, mutable_data_, index, value);
}

void Tensor::SetInt(int64_t index, int64_t value) {
  StoreAs(dtype_, mutable_data_, index, value);
}

std::vector<double> Tensor::ToDoubles() const {
  std::vector<double> values(size_);
  for (int64_t i = 0; i < size_; ++i) values[i] = GetDouble(i);
  return values;
}

Tensor Tensor::Cast(DType dtype) const {
  if (dtype == dtype_) return *this;
  Tensor result(dtype, shape_);
  VisitStorage(dtype_, [&]<class From>(From) {
    VisitStorage(dtype, [&]<class To>(To) {
      const auto* from = static_cast<const From*>(data_);
      std::transform(from, from + size_, static_cast<To*>(result.mutable_data_),
                     Convert<To, From>);
    });
  });
  ReleasePages(owner_, bytes());
  return result;
}

bool Tensor::operator==(const Tensor& other) const {
  return dtype_ == other.dtype_ && shape_ == other.shape_ &&
         (data_ == other.data_ || bytes() == other.bytes());
}

}  // namespace graft
