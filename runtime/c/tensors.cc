#include "graft/runtime/c/tensors.h"

#include <cstring>
#include <map>
#include <mutex>
#include <optional>
#include <stdexcept>

#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"
#include "graft/lowering/memory_plan.h"
#include "graft/runtime/devices.h"

namespace graft::c {
namespace {

// Far above any memory, for broadcast tensors, and far below overflow.
constexpr double kMostElements = 0x1p56;

DLDataTypeCode CodeOf(DType dtype) {
  if (IsInteger(dtype)) return IsUnsigned(dtype) ? kDLUInt : kDLInt;
  if (dtype == DType::kBool) return kDLBool;
  if (dtype == DType::kF8E4M3) return kDLFloat8_e4m3fn;
  return dtype == DType::kBF16 ? kDLBfloat : kDLFloat;
}

Tensor Gathered(const TensorRef& view) {
  Tensor dense(view.dtype, view.shape);
  if (view.size() == 0) return dense;
  auto* to = static_cast<std::byte*>(dense.mutable_data());
  Extents index(view.shape.size());
  do {
    int64_t offset = 0;
    for (size_t axis = 0; axis < index.size(); ++axis)
      offset += index[axis] * view.strides[axis];
    std::memcpy(to, view.At(offset), SizeOf(view.dtype));
    to += SizeOf(view.dtype);
  } while (NextIndex(index, view.shape));
  return dense;
}

std::mutex& ReaderMutex() {
  static std::mutex mutex;
  return mutex;
}

// One device reads all the weights of a GPU.
absl::StatusOr<std::shared_ptr<Device>> ReaderOf(int gpu) {
  static std::map<int, std::weak_ptr<Device>> readers;
  const std::scoped_lock lock(ReaderMutex());
  std::shared_ptr<Device> reader = readers[gpu].lock();
  if (reader == nullptr) {
    GRAFT_ASSIGN_OR_RETURN(reader, OpenDevice(fmt::format("cuda:{}", gpu)));
    readers[gpu] = reader;
  }
  return reader;
}

}  // namespace

DLDataType ToDlpack(DType dtype) {
  return {static_cast<uint8_t>(CodeOf(dtype)),
          static_cast<uint8_t>(8 * SizeOf(dtype)), 1};
}

absl::StatusOr<DType> FromDlpack(DLDataType dtype) {
  for (size_t i = 0; i < kDTypeTraits.size(); ++i) {
    const DLDataType known = ToDlpack(static_cast<DType>(i));
    if (dtype.code == known.code && dtype.bits == known.bits &&
        dtype.lanes == known.lanes)
      return static_cast<DType>(i);
  }
  return Unimplemented("DLPack type {} of {} bits and {} lanes is none of {}",
                       dtype.code, dtype.bits, dtype.lanes,
                       Join(EnumNames(DType{}), ", "));
}

absl::StatusOr<Backend> BackendOf(DLDevice device) {
  switch (device.device_type) {
    case kDLCPU:
    case kDLCUDAHost:
      return Backend::kCpu;
    case kDLCUDA:
    case kDLCUDAManaged:
      return Backend::kCuda;
    default:
      return Unimplemented("DLPack device type {} is neither the CPU nor CUDA",
                           static_cast<int>(device.device_type));
  }
}

absl::StatusOr<TensorRef> ViewOf(const DLTensor& tensor) {
  GRAFT_ASSIGN_OR_RETURN(const DType dtype, FromDlpack(tensor.dtype));
  if (tensor.ndim < 0 || tensor.ndim > kMaxRank)
    return InvalidArgument("rank {} is not in [0, {}]", tensor.ndim, kMaxRank);
  if (tensor.ndim > 0 && tensor.shape == nullptr)
    return InvalidArgument("the shape is null");
  Extents shape(tensor.shape, tensor.shape + tensor.ndim);
  double span = 1;
  for (const int64_t extent : shape) {
    span *= static_cast<double>(std::max<int64_t>(extent, 1));
    if (extent < 0 || span > kMostElements)
      return InvalidArgument("the shape [{}] is negative or too large",
                             Join(shape, ","));
  }
  // Before DLPack 1.2, a dense tensor could leave its strides out.
  TensorRef view =
      tensor.strides == nullptr
          ? TensorRef::Dense(nullptr, dtype, std::move(shape))
          : TensorRef{nullptr, dtype, std::move(shape),
                      Extents(tensor.strides, tensor.strides + tensor.ndim)};
  if (tensor.data != nullptr) {
    view.data = static_cast<std::byte*>(tensor.data) + tensor.byte_offset;
  } else if (view.size() > 0) {
    return InvalidArgument("the data is null");
  }
  return view;
}

absl::StatusOr<Tensor> HostTensorOf(const DLTensor& tensor) {
  GRAFT_ASSIGN_OR_RETURN(const Backend backend, BackendOf(tensor.device));
  if (backend != Backend::kCpu)
    return Unimplemented("it is on a GPU, but must be in host memory");
  GRAFT_ASSIGN_OR_RETURN(const TensorRef view, ViewOf(tensor));
  const int64_t bytes = view.size() * SizeOf(view.dtype);
  if (bytes > kMaxBufferBytes)
    return ResourceExhausted("{} is too large", view.type().ToString());
  if (bytes == 0 || !view.is_dense()) return Gathered(view);
  return Tensor::FromBytes(
      view.dtype, view.shape,
      {static_cast<const char*>(view.data), static_cast<size_t>(bytes)},
      nullptr);
}

absl::StatusOr<Tensor> Downloaded(const TensorRef& tensor, Device& device,
                                  Stream stream) {
  if (tensor.size() == 0) return Tensor(tensor.dtype, tensor.shape);
  Range reach{0, 0};
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    const int64_t span = tensor.strides[axis] * (tensor.shape[axis] - 1);
    (span < 0 ? reach.min : reach.max) += span;
  }
  Tensor all(tensor.dtype, {reach.max - reach.min + 1});
  GRAFT_RETURN_IF_ERROR(device.OnStream(stream, [&] {
    return device.is_captured()
               ? InvalidArgument("a capture cannot convert it from {}",
                                 Name(tensor.dtype))
               : device.Read(all.mutable_data(), tensor.At(reach.min),
                             all.byte_size());
  }));
  TensorRef copy = tensor;
  copy.data = TensorRef{all.mutable_data(), tensor.dtype}.At(-reach.min);
  return Gathered(copy);
}

absl::StatusOr<Tensor> WeightOf(const DLTensor& tensor,
                                std::shared_ptr<const void> owner) {
  GRAFT_ASSIGN_OR_RETURN(const Backend backend, BackendOf(tensor.device));
  GRAFT_ASSIGN_OR_RETURN(const TensorRef view, ViewOf(tensor));
  if (view.size() == 0) return Tensor(view.dtype, view.shape);
  if (backend == Backend::kCpu) {
    GRAFT_ASSIGN_OR_RETURN(Tensor host, HostTensorOf(tensor));
    if (host.data() != view.data) return host;
    return Tensor::FromBytes(view.dtype, view.shape, host.bytes(),
                             std::move(owner));
  }
  if (!view.is_dense()) return Unimplemented("a weight on a GPU must be dense");
  GRAFT_ASSIGN_OR_RETURN(const std::shared_ptr<Device> reader,
                         ReaderOf(tensor.device.device_id));
  // Passes look at a few small constants, and the CPU or a file at all.
  const auto fetch = [reader, data = view.data](int64_t offset,
                                                std::span<char> to) {
    const std::scoped_lock lock(ReaderMutex());
    const absl::Status read = reader->Read(
        to.data(), static_cast<char*>(data) + offset, std::ssize(to));
    if (!read.ok())
      throw std::runtime_error("cannot read a weight: " + Message(read));
  };
  return Tensor::Resident(
      view.dtype, view.shape,
      {tensor.device.device_id, view.data, std::move(owner)}, fetch);
}

Exported Export(Tensor tensor) {
  struct Owner {
    Tensor tensor;
    TensorRef view;
    std::optional<DLManagedTensorVersioned> managed;
  };
  TensorRef view = TensorRef::Dense(const_cast<void*>(tensor.data()),
                                    tensor.dtype(), tensor.shape());
  const bool writable = tensor.mutable_data() == tensor.data();
  auto* owner = new Owner{std::move(tensor), std::move(view)};
  owner->managed = DLManagedTensorVersioned{
      .version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION},
      .manager_ctx = owner,
      .deleter =
          [](DLManagedTensorVersioned* self) {
            delete static_cast<Owner*>(self->manager_ctx);
          },
      .flags = writable ? 0 : DLPACK_FLAG_BITMASK_READ_ONLY,
      .dl_tensor = {.data = owner->view.data,
                    .device = {kDLCPU, 0},
                    .ndim = owner->view.rank(),
                    .dtype = ToDlpack(owner->view.dtype),
                    .shape = owner->view.shape.data(),
                    .strides = owner->view.strides.data()}};
  return Exported(&*owner->managed);
}

}  // namespace graft::c
