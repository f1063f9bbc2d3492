// The interface that both backends implement.
#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "graft/backends/kernel_plan.h"
#include "graft/ir/target.h"

namespace graft {

class Communicator;  // backends/communicator.h
struct Program;      // lowering/program.h
struct Instruction;

// Queues some work.
using Queued = std::function<absl::Status()>;

inline constexpr int64_t kBoundAlignment = 16;

// A program made ready to run, at any sizes that it admits.
class Executable {
 public:
  virtual ~Executable() = default;

  // Queues one run. It neither allocates nor compiles.
  virtual absl::Status Launch(const SymbolValues& sizes) = 0;
  // For later runs, an external buffer is at this address, which is a multiple
  // of kBoundAlignment.
  virtual void Rebind(int buffer, void* address) = 0;
  // Waits for the queued runs, and reports the first bad index among them.
  virtual absl::Status Wait() = 0;
  // How often the launches were recorded for replay (as a CUDA graph).
  virtual int64_t recordings() const { return 0; }
  // The microseconds that each instruction adds to a run. It runs the
  // instructions many times, but none that commits.
  virtual absl::StatusOr<std::vector<double>> Profile(const SymbolValues&) {
    return absl::UnimplementedError(
        "only a GPU's instructions can be profiled");
  }
  // Runs those same instructions once. After each, `look` may read the
  // program's buffers.
  using Look = absl::FunctionRef<absl::Status(size_t instruction,
                                              std::span<void* const> buffers)>;
  virtual absl::Status Trace(const SymbolValues&, Look) {
    return absl::UnimplementedError("only a GPU's instructions can be traced");
  }
};

// A place in a device's queue, to read results while later work runs.
class Marker {
 public:
  virtual ~Marker() = default;

  // Moves it behind the work queued so far.
  virtual absl::Status Set() = 0;
  // For the work before the marker.
  virtual absl::Status Wait() = 0;
  // As Device::Read, but waits only for the work before the marker.
  virtual absl::Status Read(void* to, const void* from, int64_t bytes) = 0;
};

// The costly things that have been done so far. Devices on one GPU share them.
struct DeviceCounts {
  int64_t allocations = 0;
  int64_t kernel_loads = 0;  // Compiled, or read from the disk cache.
  int64_t recordings = 0;

  bool operator==(const DeviceCounts&) const = default;
};

// A device with one queue: work runs in the order it was asked for. It must
// outlive its executables, and is not thread-safe.
class Device {
 public:
  virtual ~Device() = default;

  virtual const DeviceInfo& info() const = 0;
  virtual DeviceCounts counts() const = 0;

  // Zero-filled. An error if the device does not have that much.
  virtual absl::StatusOr<Buffer> Allocate(int64_t bytes) = 0;
  // Host memory that Copy also takes, and reads or writes in the queue's order.
  virtual absl::StatusOr<Buffer> AllocatePinned(int64_t bytes) {
    return Allocate(bytes);
  }
  // What could be allocated now.
  virtual absl::StatusOr<int64_t> FreeBytes() const {
    return absl::UnimplementedError("the device does not tell its free memory");
  }
  // A tensor's elements, for reading. Asking again gives the same memory.
  virtual absl::StatusOr<Buffer> Share(const Tensor& tensor) = 0;
  // Likewise for matrices, each column after column. Only fused programs ask.
  virtual absl::StatusOr<Buffer> ShareTransposed(const Tensor&) {
    return absl::UnimplementedError("the device keeps weights as they are");
  }

  // Host memory may be reused as soon as these return.
  virtual absl::Status Write(void* to, const void* from, int64_t bytes) = 0;
  virtual absl::Status Read(void* to, const void* from, int64_t bytes) = 0;
  virtual absl::Status Zero(void* to, int64_t bytes) = 0;
  // Within the device's memory. The two do not overlap.
  virtual absl::Status Copy(void* to, const void* from, int64_t bytes) = 0;

  // The CUstream behind the queue; null on the CPU.
  virtual void* queue() const { return nullptr; }
  // What `work` queues goes to the caller's stream, in order with all other
  // work of this device. A run that repeats an earlier one is replayed as a
  // graph.
  virtual absl::Status OnStream(Stream,
                                absl::FunctionRef<absl::Status()> work) {
    return work();
  }
  // Within that work: whether the caller is capturing the stream.
  virtual bool is_captured() const { return false; }
  // Null on the CPU, where work is done by the time it has been queued.
  virtual absl::StatusOr<std::unique_ptr<Marker>> NewMarker() {
    return nullptr;
  }
  // A way to queue `work` again and again. A GPU records it now as a graph.
  virtual absl::StatusOr<Queued> Record(const Queued& work) { return work; }

  // Whether the kernel that an instruction of `program` names takes it; if not,
  // a Refusal.
  virtual absl::Status Accepts(const Instruction&, const Program&) const {
    return absl::OkStatus();
  }
  // `buffers` holds the address of each buffer of `program`, which must outlive
  // the result.
  virtual absl::StatusOr<std::unique_ptr<Executable>> Compile(
      const Program& program, std::vector<void*> buffers) = 0;

  // Direct calls, on arguments that have been checked. Unlike the rest, these
  // may come from several threads, each with its own stream and workspace.
  // A plan has its kernels loaded. A Refusal if the call's kernel refuses it.
  virtual absl::StatusOr<KernelPlan> Plan(const KernelCall& call) const = 0;
  // Waits for the verdict on its indices that a packed call leaves in the
  // workspace; OK at once if the stream is being captured.
  virtual absl::Status ReadStatus(const void* workspace, Stream stream) = 0;
  virtual absl::Status RmsNorm(const TensorRef& input, const TensorRef& gain,
                               double epsilon, const TensorRef& output,
                               Stream stream) = 0;

  // Null unless the device is one of several ranks.
  Communicator* communicator() const { return communicator_; }
  // It must outlive the executables that are compiled from now on.
  void set_communicator(Communicator* peers) { communicator_ = peers; }

 private:
  Communicator* communicator_ = nullptr;
};

}  // namespace graft
