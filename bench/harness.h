// Data and timing for GPU benchmarks.
#pragma once

#include <functional>

#include "graft/backends/cuda/cuda_device.h"
#include "graft/backends/cuda/planner.h"
#include "graft/backends/reference/reference.h"
#include "graft/bench/suites.h"
#include "graft/runtime/attention_plan.h"
#include "graft/runtime/calls/direct_call.h"
#include "graft/runtime/calls/managed_call.h"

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

// Queues one call, on the copies of that turn.
using Turn = std::function<absl::Status(int64_t turn)>;
// Queues one call of a plan.
using PlanRunner = std::function<absl::Status(const KernelCall&)>;

class Harness {
 public:
  static absl::StatusOr<Harness> Open(int ordinal);

  cuda::Gpu& gpu() const { return *gpu_; }
  cuda::StreamHandle stream() const { return stream_.get(); }

  std::unique_ptr<Device> NewDevice() const { return DeviceOn(*gpu_, stream_); }

  // The plain public call, as the C interface and Python make it.
  template <class Arguments>
  absl::Status Call(const Arguments& arguments,
                    IndexErrors index_errors = IndexErrors::kDeferred) const {
    return ManagedCall(*device_, arguments, stream(), index_errors);
  }
  // The kernel that runs it.
  template <class Arguments>
  absl::StatusOr<std::string> KernelOf(const Arguments& arguments) const {
    GRAFT_ASSIGN_OR_RETURN(const auto plan, PlanAttention(*device_, arguments));
    return plan.kernel();
  }

  // For sweeps: that call's launches under other options, without cuDNN.
  absl::StatusOr<cuda::Launches> Tune(absl::StatusOr<CheckedCall> checked,
                                      const cuda::PlanOptions& options) const;
  absl::StatusOr<PlanRunner> Load(const cuda::Launches& launches) const;

  // Elements of about normal distribution, times `spread`.
  absl::StatusOr<Buffer> Random(DType dtype, int64_t count, float spread = 1);
  // If a call touches only a `share` of its copy, there are more copies.
  absl::StatusOr<Rotation> RandomRotation(DType dtype, int64_t count,
                                          float spread = 1, double share = 1);
  absl::StatusOr<Buffer> Upload(const Tensor& tensor) const;
  absl::StatusOr<Tensor> Download(const void* data, DType dtype,
                                  Extents shape) const;

  // The median microseconds a call, over replays of a graph of `turns` calls.
  absl::StatusOr<double> Time(int64_t turns, const Turn& call) const;
  // That, and the time with an ordinary kernel between the calls.
  absl::StatusOr<CallTimes> TimeBothWays(int64_t turns, const Turn& call);
  // The time of the fastest of some kernels that only read the first `bytes` of
  // each copy.
  absl::StatusOr<double> ReadLimit(const Rotation& rotation, int64_t bytes);
  // The bytes a microsecond of such a read of so many.
  absl::StatusOr<double> ReadRate(int64_t bytes);

 private:
  cuda::Gpu* gpu_ = nullptr;
  std::shared_ptr<CUstream_st> stream_;
  std::shared_ptr<Device> device_;
  unsigned seed_ = 0;
};

}  // namespace graft::bench
