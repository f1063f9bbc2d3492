#include "graft/ir/tensor.h"

#include <sys/mman.h>

#include <atomic>
#include <cstring>
#include <mutex>
#include <new>
#include <utility>

#include "graft/ir/storage.h"
#include "graft/ir/support/parallel.h"
#include "graft/ir/support/status.h"

namespace graft {
namespace {

// Elements that are fetched or converted at a time. They fit the L2 cache.
constexpr int64_t kPieceElements = 1 << 16;
// A thread fills a huge page at a time, so that no two wait for one.
constexpr int64_t kHugePageBytes = 2 << 20;
// Large blocks bypass the heap, which would keep them after they are freed.
constexpr int64_t kLeastMappedBytes = kHugePageBytes / 8;

absl::Status CheckByteSize(DType dtype, const Extents& shape, int64_t bytes) {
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
  if (needed == bytes) return absl::OkStatus();
  return InvalidArgument("{} needs {} bytes, but has {}", type.ToString(),
                         needed, bytes);
}

std::shared_ptr<char> AllocateElements(int64_t bytes) {
  if (bytes < kLeastMappedBytes) {
    constexpr std::align_val_t kCacheLine{64};
    return {static_cast<char*>(operator new(bytes, kCacheLine)),
            [=](char* data) { operator delete(data, kCacheLine); }};
  }
  void* pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) throw std::bad_alloc();
  madvise(pages, bytes, MADV_HUGEPAGE);
  return {static_cast<char*>(pages),
          [bytes](char* data) { munmap(data, bytes); }};
}

// Calls `visit(first, count)` on the parts of `total`, on all threads.
void ForEachPart(int64_t total, int64_t part,
                 absl::FunctionRef<void(int64_t, int64_t)> visit) {
  if (total <= part) return visit(0, total);
  ParallelFor((total + part - 1) / part, [&](size_t i) {
    const int64_t first = static_cast<int64_t>(i) * part;
    visit(first, std::min(part, total - first));
  });
}

void ConvertElements(DType from_type, const void* from, DType to_type, void* to,
                     int64_t count) {
  VisitStorage(from_type, [&]<class From>(From) {
    VisitStorage(to_type, [&]<class To>(To) {
      const auto* first = static_cast<const From*>(from);
      std::transform(first, first + count, static_cast<To*>(to),
                     [](From value) { return Convert<To>(value); });
    });
  });
}

Magnitudes MagnitudesOf(DType dtype, const void* data, int64_t count) {
  return VisitStorage(dtype, [&]<class S>(S) {
    Magnitudes found;
    for (const S element : std::span(static_cast<const S*>(data), count)) {
      const double size = std::fabs(Convert<double>(element));
      if (size <= found.largest_finite) continue;
      if (std::isfinite(size)) {
        found.largest_finite = size;
      } else {
        found.all_finite = false;
      }
    }
    return found;
  });
}

}  // namespace

// The elements of a deferred tensor.
class Tensor::Source {
 public:
  Source(int64_t bytes, Fetch fetch)
      : bytes_(bytes), fetch_(std::make_shared<Fetch>(std::move(fetch))) {}
  explicit Source(std::function<Tensor()> make) : make_(std::move(make)) {}

  static Tensor TensorOf(std::shared_ptr<Source> source, DType dtype,
                         Extents shape) {
    Tensor tensor;
    tensor.dtype_ = dtype;
    tensor.size_ = Product(shape);
    tensor.shape_ = std::move(shape);
    tensor.deferred_ = source.get();
    tensor.owner_ = std::move(source);
    return tensor;
  }

  const char* All() {
    if (const char* data = fetched_) return data;
    const std::scoped_lock lock(mutex_);
    if (make_ != nullptr) {
      made_ = make_();
      make_ = nullptr;
      return fetched_ = made_.bytes().data();
    }
    if (fetch_ == nullptr) return fetched_;
    memory_ = AllocateElements(bytes_);
    ForEachPart(bytes_, kHugePageBytes, [&](int64_t first, int64_t count) {
      (*fetch_)(first, {memory_.get() + first, static_cast<size_t>(count)});
    });
    fetch_ = nullptr;
    return fetched_ = memory_.get();
  }

  // Null once all has been fetched.
  std::shared_ptr<const Fetch> fetch() {
    const std::scoped_lock lock(mutex_);
    return fetch_;
  }

  // Null once it has been made.
  std::function<Tensor()> make() {
    const std::scoped_lock lock(mutex_);
    return make_;
  }

  Residence residence;
  std::shared_ptr<const Quantised> quantised;

 private:
  int64_t bytes_ = 0;
  std::function<Tensor()> make_;
  Tensor made_;
  std::mutex mutex_;
  std::shared_ptr<const Fetch> fetch_;
  std::shared_ptr<char> memory_;
  std::atomic<const char*> fetched_ = nullptr;
};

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
  std::shared_ptr<char> memory = AllocateElements(byte_size());
  if (byte_size() < kLeastMappedBytes)
    std::memset(memory.get(), 0, byte_size());
  data_ = mutable_data_ = memory.get();
  owner_ = std::move(memory);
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
  GRAFT_RETURN_IF_ERROR(CheckByteSize(dtype, shape, std::ssize(bytes)));
  Tensor tensor;
  if (reinterpret_cast<uintptr_t>(bytes.data()) % SizeOf(dtype) != 0) {
    tensor = Tensor(dtype, std::move(shape));
    std::memcpy(std::exchange(tensor.mutable_data_, nullptr), bytes.data(),
                bytes.size());
    return tensor;
  }
  tensor.dtype_ = dtype;
  tensor.size_ = Product(shape);
  tensor.shape_ = std::move(shape);
  tensor.owner_ = std::move(owner);
  tensor.data_ = bytes.data();
  return tensor;
}

absl::StatusOr<Tensor> Tensor::Deferred(DType dtype, Extents shape,
                                        int64_t byte_size, Fetch fetch) {
  GRAFT_RETURN_IF_ERROR(CheckByteSize(dtype, shape, byte_size));
  auto source = std::make_shared<Source>(byte_size, std::move(fetch));
  return Source::TensorOf(std::move(source), dtype, std::move(shape));
}

Tensor Tensor::Lazy(DType dtype, Extents shape, std::function<Tensor()> make,
                    std::shared_ptr<const Quantised> quantised) {
  auto source = std::make_shared<Source>(std::move(make));
  source->quantised = std::move(quantised);
  return Source::TensorOf(std::move(source), dtype, std::move(shape));
}

const Quantised* Tensor::quantised() const {
  return deferred_ != nullptr ? deferred_->quantised.get() : nullptr;
}

absl::StatusOr<Tensor> Tensor::Resident(DType dtype, Extents shape,
                                        Residence residence, Fetch fetch) {
  const int64_t bytes = Product(shape) * SizeOf(dtype);
  GRAFT_ASSIGN_OR_RETURN(Tensor tensor, Deferred(dtype, std::move(shape), bytes,
                                                 std::move(fetch)));
  tensor.deferred_->residence = std::move(residence);
  return tensor;
}

const Tensor::Residence* Tensor::residence() const {
  return deferred_ != nullptr && deferred_->residence.address != nullptr
             ? &deferred_->residence
             : nullptr;
}

const void* Tensor::Fetched() const { return deferred_->All(); }

void Tensor::Peek(int64_t offset, std::span<char> to) const {
  if (const auto fetch = deferred_ != nullptr ? deferred_->fetch() : nullptr)
    return (*fetch)(offset, to);
  bytes().copy(to.data(), to.size(), offset);
}

bool Tensor::is_unmade() const {
  return deferred_ != nullptr && deferred_->make() != nullptr;
}

Tensor Tensor::MadeAfresh() const {
  const auto make = deferred_ != nullptr ? deferred_->make() : nullptr;
  return make != nullptr ? make() : *this;
}

double Tensor::GetDouble(int64_t index) const {
  return LoadAs<double>(dtype_, data(), index);
}

int64_t Tensor::GetInt(int64_t index) const {
  return LoadAs<int64_t>(dtype_, data(), index);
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
  ConvertElements(dtype_, data(), dtype, result.mutable_data_, size_);
  return result;
}

Tensor Tensor::CastLater(DType dtype) const {
  if (dtype == dtype_ || size_ == 0) return Cast(dtype);
  const auto fetch = [from = *this, dtype](int64_t offset, std::span<char> to) {
    const int64_t width = SizeOf(from.dtype_);
    const int64_t first = offset / SizeOf(dtype);
    const int64_t total = std::ssize(to) / SizeOf(dtype);
    std::vector<char> piece;
    for (int64_t done = 0; done < total; done += kPieceElements) {
      const int64_t count = std::min(kPieceElements, total - done);
      piece.resize(count * width);
      from.Peek((first + done) * width, piece);
      ConvertElements(from.dtype_, piece.data(), dtype,
                      &to[done * SizeOf(dtype)], count);
    }
  };
  return Deferred(dtype, shape_, size_ * SizeOf(dtype), fetch).value();
}

Tensor Tensor::CopyLater(DType dtype, Extents shape) const {
  const auto fetch = [from = *this](int64_t offset, std::span<char> to) {
    from.Peek(offset, to);
  };
  return Deferred(dtype, std::move(shape), byte_size(), fetch).value();
}

Magnitudes Tensor::Measure() const {
  Magnitudes all;
  std::mutex mutex;
  ForEachPart(size_, kPieceElements, [&](int64_t first, int64_t count) {
    std::vector<char> piece(count * SizeOf(dtype_));
    Peek(first * SizeOf(dtype_), piece);
    const Magnitudes part = MagnitudesOf(dtype_, piece.data(), count);
    const std::scoped_lock lock(mutex);
    all = {std::max(all.largest_finite, part.largest_finite),
           all.all_finite && part.all_finite};
  });
  return all;
}

bool Tensor::operator==(const Tensor& other) const {
  return dtype_ == other.dtype_ && shape_ == other.shape_ &&
         (identity() == other.identity() || bytes() == other.bytes());
}

}  // namespace graft
