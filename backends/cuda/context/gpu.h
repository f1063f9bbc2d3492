// One GPU: its memory, kernels, streams and graphs. No CUDA header shows here.
#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "graft/backends/cuda/jit/compiler.h"
#include "graft/backends/device.h"
#include "graft/ir/support/arithmetic.h"

// NOLINTBEGIN(readability-identifier-naming): the driver's own handle types.
struct CUctx_st;
struct CUfunc_st;
struct CUgraphExec_st;
struct CUstream_st;
// NOLINTEND(readability-identifier-naming)

namespace graft::cuda {

using StreamHandle = CUstream_st*;

// Its entry point is `extern "C" kernel`, and takes one struct.
struct KernelSource {
  std::string text;
  int threads = 0;
  int shared_bytes = 0;
  // Whether blocks with much shared memory must be able to start beside its
  // own.
  bool leaves_room = false;
};

struct Kernel {
  CUfunc_st* function = nullptr;
  int threads = 0;
  int shared_bytes = 0;
  int blocks_per_multiprocessor = 0;
};

enum class Ordering : uint8_t {
  kAfterPrevious,
  // The kernel calls AwaitPreviousKernel itself, so it may be launched early.
  kOverlapsPrevious,
};

// A recording of launches, to be replayed.
using Recording = std::shared_ptr<CUgraphExec_st>;

// Thread-safe. There is one for each GPU, for the life of the process.
class Gpu {
 public:
  // With `as_sm`, kernels are built and sized as for that older architecture,
  // which is how its code paths are tested on a newer GPU.
  static absl::StatusOr<Gpu*> Open(int ordinal, int as_sm = 0);
  // What the driver says of a GPU; it makes no context.
  static absl::StatusOr<DeviceInfo> Describe(int ordinal);

  // Makes the GPU's context current on this thread while it lives.
  class Scope {
   public:
    explicit Scope(const Gpu& gpu);
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    bool pushed_;
  };

  const DeviceInfo& info() const { return info_; }
  DeviceCounts counts() const {
    return {allocations_, kernel_loads_, recordings_};
  }

  // The contents are undefined.
  absl::StatusOr<Buffer> Allocate(int64_t bytes) const;
  absl::StatusOr<Buffer> AllocatePinned(int64_t bytes) const;
  absl::StatusOr<int64_t> FreeBytes() const;
  absl::StatusOr<std::shared_ptr<CUstream_st>> NewStream() const;

  // Compiles, in parallel, those that are in neither memory nor the disk cache.
  absl::StatusOr<std::vector<Kernel>> Load(
      std::span<const KernelSource> sources);
  absl::StatusOr<Kernel> Load(const KernelSource& source);

  template <class Params>
  absl::Status Launch(const Kernel& kernel, int64_t blocks,
                      const Params& params, StreamHandle stream,
                      Ordering ordering = Ordering::kAfterPrevious) const {
    return LaunchWith(kernel, blocks, &params, stream, ordering);
  }

  absl::Status Write(void* to, const void* from, int64_t bytes,
                     StreamHandle stream) const;
  // Waits for the stream.
  absl::Status Read(void* to, const void* from, int64_t bytes,
                    StreamHandle stream) const;
  absl::Status Copy(void* to, const void* from, int64_t bytes,
                    StreamHandle stream) const;
  absl::Status Fill(void* to, uint8_t byte, int64_t bytes,
                    StreamHandle stream) const;
  // Unlike a Write, it can be recorded.
  absl::Status SetWord(void* to, uint32_t word, StreamHandle stream) const;
  absl::Status Wait(StreamHandle stream) const;

  // Records what `launches` queues on the stream, without running it.
  absl::StatusOr<Recording> Record(
      StreamHandle stream, const std::function<absl::Status()>& launches) const;
  absl::StatusOr<bool> IsRecording(StreamHandle stream) const;
  absl::Status Replay(const Recording& recording, StreamHandle stream) const;
  // One replay's time on the device, in microseconds.
  absl::StatusOr<double> Time(const Recording& recording,
                              StreamHandle stream) const;

 private:
  Gpu() = default;
  absl::Status Start(int ordinal, int as_sm);
  absl::StatusOr<Kernel> LoadImage(const std::string& image,
                                   const KernelSource& source) const;
  absl::Status LaunchWith(const Kernel& kernel, int64_t blocks,
                          const void* params, StreamHandle stream,
                          Ordering ordering) const;

  CUctx_st* context_ = nullptr;
  DeviceInfo info_;
  CompileTarget target_;
  std::mutex mutex_;
  std::map<std::string, Kernel> kernels_;
  mutable std::atomic<int64_t> allocations_ = 0;
  mutable std::atomic<int64_t> kernel_loads_ = 0;
  mutable std::atomic<int64_t> recordings_ = 0;
};

}  // namespace graft::cuda
