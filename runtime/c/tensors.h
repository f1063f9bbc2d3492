// DLPack tensors, to and from the library's own.
#pragma once

#include <memory>

#include "graft/backends/device.h"
#include "graft/backends/tensor_ref.h"
#include "graft/c_api.h"
#include "graft/ir/target.h"

namespace graft::c {

DLDataType ToDlpack(DType dtype);
absl::StatusOr<DType> FromDlpack(DLDataType dtype);

// Whose kernels can address that memory.
absl::StatusOr<Backend> BackendOf(DLDevice device);

// The same memory.
absl::StatusOr<TensorRef> ViewOf(const DLTensor& tensor);

// Of a tensor in host memory. It borrows the elements if they are dense.
absl::StatusOr<Tensor> HostTensorOf(const DLTensor& tensor);

// A copy in host memory of a tensor of the device, made in the order of
// `stream`.
absl::StatusOr<Tensor> Downloaded(const TensorRef& tensor, Device& device,
                                  Stream stream);

// A constant that stays where it is, on the host or a GPU, while `owner` lives.
// One on a GPU is dense, and has been written.
absl::StatusOr<Tensor> WeightOf(const DLTensor& tensor,
                                std::shared_ptr<const void> owner = nullptr);

struct CallDeleter {
  void operator()(DLManagedTensorVersioned* tensor) const {
    if (tensor->deleter != nullptr) tensor->deleter(tensor);
  }
};
using Exported = std::unique_ptr<DLManagedTensorVersioned, CallDeleter>;

// It shares the elements, and keeps them alive.
Exported Export(Tensor tensor);

}  // namespace graft::c
