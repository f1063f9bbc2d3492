#include "graft/runtime/c/tensors.h"

#include <cstring>
#include <optional>

#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"
#include "graft/lowering/memory_plan.h"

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

DLDataType ToDlpack(DType dtype) {
  return {static_cast<uint8_t>(CodeOf(dtype)),
          static_cast<uint8_t>(8 * SizeOf(dtype)), 1};
}

// The strides of axes of extent 1 mean nothing.
bool IsDense(const TensorRef& tensor) {
  int64_t expected = 1;
  for (int axis = tensor.rank(); axis-- > 0; expected *= tensor.shape[axis]) {
    if (tensor.shape[axis] != 1 && tensor.strides[axis] != expected)
      return false;
  }
  return true;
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

}  // namespace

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
  const Extents shape(tensor.shape, tensor.shape + tensor.ndim);
  double span = 1;
  for (const int64_t extent : shape) {
    span *= static_cast<double>(std::max<int64_t>(extent, 1));
    if (extent < 0 || span > kMostElements)
      return InvalidArgument("the shape [{}] is negative or too large",
                             Join(shape, ","));
  }
  TensorRef view = TensorRef::Dense(nullptr, dtype, shape);
  if (tensor.data != nullptr) {
    view.data = static_cast<std::byte*>(tensor.data) + tensor.byte_offset;
  } else if (view.size() > 0) {
    return InvalidArgument("the data is null");
  }
  // Before DLPack 1.2, a dense tensor could leave these out.
  if (tensor.strides != nullptr)
    view.strides.assign(tensor.strides, tensor.strides + tensor.ndim);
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
  if (bytes == 0 || !IsDense(view)) return Gathered(view);
  return Tensor::FromBytes(
      view.dtype, view.shape,
      {static_cast<const char*>(view.data), static_cast<size_t>(bytes)},
      nullptr);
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
