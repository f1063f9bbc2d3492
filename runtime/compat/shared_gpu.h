// The one device behind the functions of namespace ml.
#pragma once

#include <functional>

#include "graft/backends/device.h"
#include "graft/runtime/attention.h"
#include "graft/runtime/compat/gpu_cuda.h"

namespace graft::compat {

// 1 if `status` is OK. Otherwise 0, and it becomes the thread's last error.
int Report(const absl::Status& status);
// The same for `use` of the GPU, which no other thread has meanwhile.
int WithGpu(const std::function<absl::Status(Device&)>& use);

DType ToDType(ml::CudaDType dtype);

}  // namespace graft::compat
