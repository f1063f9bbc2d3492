// Helpers for tests of the C interface.
#pragma once

#include <deque>

#include "graft/backends/device.h"
#include "graft/c_api.h"
#include "graft/tests/support/varlen_case.h"

#define EXPECT_C_ERROR(call, code, text)                         \
  do {                                                           \
    EXPECT_EQ(call, code);                                       \
    EXPECT_THAT(graft_last_error(), ::testing::HasSubstr(text)); \
  } while (false)

namespace graft::test {

// It points into `tensor`.
inline DLTensor AsDlpack(TensorRef& tensor, DLDevice device = {kDLCPU, 0}) {
  const DLDataTypeCode code = tensor.dtype == DType::kBool   ? kDLBool
                              : tensor.dtype == DType::kBF16 ? kDLBfloat
                              : tensor.dtype == DType::kF8E4M3
                                  ? kDLFloat8_e4m3fn
                              : IsFloat(tensor.dtype)    ? kDLFloat
                              : IsUnsigned(tensor.dtype) ? kDLUInt
                                                         : kDLInt;
  return {.data = tensor.data,
          .device = device,
          .ndim = tensor.rank(),
          .dtype = {static_cast<uint8_t>(code),
                    static_cast<uint8_t>(8 * SizeOf(tensor.dtype)), 1},
          .shape = tensor.shape.data(),
          .strides = tensor.strides.data()};
}

// In a device's memory, alive as long as this is.
class CTensors {
 public:
  explicit CTensors(Device& device) : device_(device), memory_(device) {}

  // Null for an absent tensor.
  DLTensor* Wrap(const TensorRef& tensor) {
    if (!tensor.present()) return nullptr;
    Entry& entry = entries_.emplace_back(Entry{tensor});
    const bool gpu = device_.info().backend == Backend::kCuda;
    entry.dlpack = AsDlpack(entry.tensor, {gpu ? kDLCUDA : kDLCPU, 0});
    return &entry.dlpack;
  }
  DLTensor* Put(const Tensor& tensor, const Extents& order = {}) {
    return Wrap(memory_.Put(tensor, order));
  }
  DLTensor* PoisonedLike(const Tensor& tensor) {
    return Wrap(memory_.Poisoned(tensor.dtype(), tensor.shape()));
  }
  Tensor Get(const DLTensor* tensor) {
    return memory_.Get(std::ranges::find(entries_, tensor, [](Entry& entry) {
                         return &entry.dlpack;
                       })->tensor);
  }

  DeviceTensors& memory() { return memory_; }
  // The one that tensors are written and read on.
  void* stream() const { return device_.queue(); }

 private:
  struct Entry {
    TensorRef tensor;
    DLTensor dlpack = {.device = {kDLCPU, 0}};
  };

  Device& device_;
  DeviceTensors memory_;
  std::deque<Entry> entries_;
};

}  // namespace graft::test
