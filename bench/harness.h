// Data and timing for GPU benchmarks.
#pragma once

#include <functional>

#include "graft/backends/cuda/dense.h"
#include "graft/backends/reference/reference.h"

namespace graft::bench {

// Copies of one input, enough that each has left the L2 cache by its next turn.
struct Rotation {
  Buffer memory;
  int64_t bytes = 0;  // Of one copy.
  int64_t copies = 0;

  void* At(int64_t turn) const {
    return static_cast<std::byte*>(memory.get()) + turn % copies * bytes;
  }
  // Calls to a timed graph; short calls need many to hide its own start.
  int64_t turns() const { return RoundUp(8, copies); }
};

// The larger of the two errors; a DataLoss status if it is above the tolerance.
absl::StatusOr<double> CheckResult(const Tensor& output,
                                   const reference::Array& expected);

// Queues one call of a plan.
using DenseRunner = std::function<absl::Status(const attention::Call&)>;

class Harness {
 public:
  static absl::StatusOr<Harness> Open(int ordinal);

  cuda::Gpu& gpu() const { return *gpu_; }
  cuda::StreamHandle stream() const { return stream_.get(); }

  cuda::Cudnn& cudnn() const { return *cudnn_; }
  std::unique_ptr<Device> NewDevice() const { return DeviceOn(*gpu_, stream_); }
  // Loads its kernel, and gives it scratch as a program would.
  absl::StatusOr<DenseRunner> Prepare(const cuda::DensePlan& plan) const;

  // Elements of about normal distribution, times `spread`.
  absl::StatusOr<Buffer> Random(DType dtype, int64_t count, float spread = 1);
  // If a call touches only a `share` of its copy, there are more copies.
  absl::StatusOr<Rotation> RandomRotation(DType dtype, int64_t count,
                                          float spread = 1, double share = 1);
  absl::StatusOr<Buffer> Upload(const Tensor& tensor) const;
  absl::StatusOr<Tensor> Download(const void* data, DType dtype,
                                  Extents shape) const;

  // The median microseconds a call, over replays of a graph of `turns` calls.
  absl::StatusOr<double> Time(
      int64_t turns,
      const std::function<absl::Status(int64_t turn)>& call) const;
  // The time of the fastest of some kernels that only read the first `bytes` of
  // each copy.
  absl::StatusOr<double> ReadLimit(const Rotation& rotation, int64_t bytes);

 private:
  cuda::Gpu* gpu_ = nullptr;
  std::shared_ptr<CUstream_st> stream_;
  std::shared_ptr<cuda::Cudnn> cudnn_;
  unsigned seed_ = 0;
};

}  // namespace graft::bench
