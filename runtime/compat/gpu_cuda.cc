#include "graft/runtime/compat/gpu_cuda.h"

#include <mutex>

#include "graft/ir/support/status.h"
#include "graft/lowering/memory_plan.h"
#include "graft/runtime/compat/shared_gpu.h"
#include "graft/runtime/devices.h"

namespace graft::compat {
namespace {

std::string& LastError() {
  thread_local std::string error;
  return error;
}

absl::Status CheckCount(const ml::CudaBuffer& buffer, size_t count) {
  if (static_cast<int64_t>(count) == buffer.size()) return absl::OkStatus();
  return InvalidArgument("{} values do not match a buffer of {}", count,
                         buffer.size());
}

}  // namespace

int Report(const absl::Status& status) {
  if (status.ok()) return 1;
  LastError() = Message(status);
  return 0;
}

int WithGpu(const std::function<absl::Status(Device&)>& use) {
  struct State {
    std::recursive_mutex mutex;
    absl::StatusOr<std::shared_ptr<Device>> device = OpenDevice("cuda");
  };
  static auto* const kState = new State;
  const std::scoped_lock lock(kState->mutex);
  return Report(kState->device.ok() ? use(**kState->device)
                                    : kState->device.status());
}

DType ToDType(ml::CudaDType dtype) {
  if (dtype == ml::CudaDType::F32) return DType::kF32;
  return dtype == ml::CudaDType::F16 ? DType::kF16 : DType::kBF16;
}

}  // namespace graft::compat

namespace ml {

using graft::Device;
using graft::compat::ToDType;
using graft::compat::WithGpu;

const std::string& cuda_last_error() { return graft::compat::LastError(); }

int cuda_available() {
  return WithGpu([](Device&) { return absl::OkStatus(); });
}

void* cuda_stream() {
  void* stream = nullptr;
  WithGpu([&](Device& gpu) {
    stream = gpu.queue();
    return absl::OkStatus();
  });
  return stream;
}

int cuda_synchronize() {
  // Even a read of nothing waits for the queue.
  return WithGpu([](Device& gpu) { return gpu.Read(nullptr, nullptr, 0); });
}

CudaBuffer::CudaBuffer(int64_t size, CudaDType dtype) : dtype_(dtype) {
  WithGpu([&](Device& gpu) -> absl::Status {
    if (size < 0 || size > graft::kMaxBufferBytes)
      return graft::InvalidArgument("a buffer cannot have {} elements", size);
    GRAFT_ASSIGN_OR_RETURN(memory_,
                           gpu.Allocate(size * SizeOf(ToDType(dtype))));
    size_ = size;
    return absl::OkStatus();
  });
}

int CudaBuffer::upload(std::span<const float> values) const {
  return WithGpu([&](Device& gpu) {
    GRAFT_RETURN_IF_ERROR(graft::compat::CheckCount(*this, values.size()));
    if (dtype_ == CudaDType::F32)
      return gpu.Write(data(), values.data(), size_ * 4);
    graft::Tensor host(ToDType(dtype_), {size_});
    for (int64_t i = 0; i < size_; ++i) host.SetDouble(i, values[i]);
    return gpu.Write(data(), host.data(), host.byte_size());
  });
}

int CudaBuffer::download(std::span<float> values) const {
  return WithGpu([&](Device& gpu) {
    GRAFT_RETURN_IF_ERROR(graft::compat::CheckCount(*this, values.size()));
    if (dtype_ == CudaDType::F32)
      return gpu.Read(values.data(), data(), size_ * 4);
    graft::Tensor host(ToDType(dtype_), {size_});
    GRAFT_RETURN_IF_ERROR(
        gpu.Read(host.mutable_data(), data(), host.byte_size()));
    for (int64_t i = 0; i < size_; ++i)
      values[i] = static_cast<float>(host.GetDouble(i));
    return absl::OkStatus();
  });
}

int CudaGraph::capture(const std::function<int()>& calls) {
  return WithGpu([&](Device& gpu) -> absl::Status {
    GRAFT_ASSIGN_OR_RETURN(const graft::Queued replay, gpu.Record([&] {
      return calls() != 0 ? absl::OkStatus()
                          : absl::AbortedError(cuda_last_error());
    }));
    replay_ = [replay] { return WithGpu([&](Device&) { return replay(); }); };
    return absl::OkStatus();
  });
}

int CudaGraph::launch() const {
  return replay_ ? replay_()
                 : graft::compat::Report(graft::InvalidArgument(
                       "the graph has captured nothing"));
}

}  // namespace ml
