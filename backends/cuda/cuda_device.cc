#include "graft/backends/cuda/cuda_device.h"

#include <algorithm>
#include <list>

#include "graft/backends/calls/index_error.h"
#include "graft/backends/cuda/codegen/codegen.h"
#include "graft/backends/cuda/codegen/instruction_params.h"
#include "graft/backends/cuda/context/marker.h"
#include "graft/backends/cuda/context/queue.h"
#include "graft/backends/cuda/flash/varlen.h"
#include "graft/backends/cuda/launchers.h"
#include "graft/backends/cuda/libraries/blas.h"
#include "graft/backends/cuda/libraries/cudnn_attention.h"
#include "graft/backends/cuda/planner.h"
#include "graft/backends/cuda/product/transpose.h"
#include "graft/ir/support/status.h"

namespace graft::cuda {
namespace {

using attention::Fault;
using attention::Int64;

class CudaDevice : public Device {
 public:
  CudaDevice(Gpu& gpu, std::shared_ptr<CUstream_st> stream)
      : gpu_(gpu), queue_(gpu, std::move(stream)) {}

  const DeviceInfo& info() const override { return gpu_.info(); }
  DeviceCounts counts() const override { return gpu_.counts(); }

  absl::StatusOr<Buffer> Allocate(int64_t bytes) override {
    GRAFT_ASSIGN_OR_RETURN(Buffer buffer, gpu_.Allocate(bytes));
    GRAFT_RETURN_IF_ERROR(Zero(buffer.get(), bytes));
    return buffer;
  }

  absl::StatusOr<Buffer> AllocatePinned(int64_t bytes) override {
    return gpu_.AllocatePinned(bytes);
  }
  absl::StatusOr<int64_t> FreeBytes() const override {
    return gpu_.FreeBytes();
  }

  absl::StatusOr<Buffer> Share(const Tensor& tensor) override {
    return Remembered(tensor, 0, [&] { return Upload(tensor); });
  }

  absl::StatusOr<Buffer> ShareTransposed(const Tensor& matrix) override {
    return Remembered(
        matrix, matrix.shape().end()[-2], [&]() -> absl::StatusOr<Buffer> {
          GRAFT_ASSIGN_OR_RETURN(const Buffer rows, Upload(matrix));
          GRAFT_ASSIGN_OR_RETURN(Buffer columns,
                                 gpu_.Allocate(matrix.byte_size()));
          GRAFT_ASSIGN_OR_RETURN(const StreamHandle stream, queue_.Next());
          GRAFT_RETURN_IF_ERROR(LaunchTranspose(
              gpu_,
              TensorRef::Dense(rows.get(), matrix.dtype(), matrix.shape()),
              columns.get(), stream));
          GRAFT_RETURN_IF_ERROR(gpu_.Wait(stream));
          return columns;
        });
  }

  absl::Status Write(void* to, const void* from, int64_t bytes) override {
    GRAFT_ASSIGN_OR_RETURN(const StreamHandle stream, queue_.Next());
    return gpu_.Write(to, from, bytes, stream);
  }
  absl::Status Read(void* to, const void* from, int64_t bytes) override {
    GRAFT_ASSIGN_OR_RETURN(const StreamHandle stream, queue_.Next());
    return gpu_.Read(to, from, bytes, stream);
  }
  absl::Status Copy(void* to, const void* from, int64_t bytes) override {
    GRAFT_ASSIGN_OR_RETURN(const StreamHandle stream, queue_.Next());
    return gpu_.Copy(to, from, bytes, stream);
  }
  absl::Status Zero(void* to, int64_t bytes) override {
    GRAFT_ASSIGN_OR_RETURN(const StreamHandle stream, queue_.Next());
    return gpu_.Fill(to, 0, bytes, stream);
  }

  void* queue() const override { return stream(); }

  absl::Status OnStream(Stream stream,
                        absl::FunctionRef<absl::Status()> work) override {
    return queue_.Lend(Resolve(stream), work);
  }
  bool is_captured() const override { return queue_.is_captured(); }

  absl::StatusOr<std::unique_ptr<Marker>> NewMarker() override {
    return cuda::NewMarker(gpu_, stream());
  }

  absl::StatusOr<Queued> Record(const Queued& work) override {
    GRAFT_ASSIGN_OR_RETURN(const Recording recording,
                           gpu_.Record(stream(), work));
    return [this, recording] { return gpu_.Replay(recording, stream()); };
  }

  absl::StatusOr<std::unique_ptr<Executable>> Compile(
      const Program& program, std::vector<void*> buffers) override;

  absl::Status Accepts(const Instruction& instruction,
                       const Program& program) const override {
    return MakeLauncher(instruction, program, info(), &cudnn_).status();
  }

  absl::StatusOr<KernelPlan> Plan(const KernelCall& call) const override {
    GRAFT_ASSIGN_OR_RETURN(Launches launches,
                           PlanLaunches(call, info(), {&cudnn_}));
    return LoadPlan(gpu_, std::move(launches), stream());
  }

  absl::Status ReadStatus(const void* workspace, Stream stream) override {
    GRAFT_ASSIGN_OR_RETURN(const bool recording,
                           gpu_.IsRecording(Resolve(stream)));
    return recording ? absl::OkStatus()
                     : ReadVarlenStatus(gpu_, workspace, Resolve(stream));
  }

  absl::Status RmsNorm(const TensorRef& input, const TensorRef& gain,
                       double epsilon, const TensorRef& output,
                       Stream stream) override {
    return LaunchRmsNorm(gpu_, input, gain, epsilon, output, Resolve(stream));
  }

  // Programs share these two, since their launches take turns on the queue.
  absl::StatusOr<const Blas*> OpenBlas() {
    if (blas_.handle == nullptr) {
      GRAFT_ASSIGN_OR_RETURN(blas_, Blas::Open(gpu_));
    }
    return &blas_;
  }
  absl::StatusOr<Buffer> Workspace(int64_t bytes) {
    Buffer buffer = workspace_.lock();
    if (buffer != nullptr && bytes <= workspace_bytes_) return buffer;
    GRAFT_ASSIGN_OR_RETURN(buffer, Allocate(bytes));
    workspace_ = buffer;
    workspace_bytes_ = bytes;
    return buffer;
  }

  Gpu& gpu() const { return gpu_; }
  Cudnn* cudnn() const { return &cudnn_; }
  StreamHandle stream() const { return queue_.own(); }
  Queue& order() { return queue_; }

 private:
  StreamHandle Resolve(Stream stream) const {
    return stream ? static_cast<StreamHandle>(*stream) : queue_.own();
  }

  absl::StatusOr<Buffer> Upload(const Tensor& tensor) {
    const Tensor::Residence* place = tensor.residence();
    void* const resident = place != nullptr && place->gpu == info().ordinal
                               ? place->address
                               : nullptr;
    if (resident != nullptr &&
        reinterpret_cast<uintptr_t>(resident) % kBoundAlignment == 0)
      return Buffer(std::make_shared<Tensor>(tensor), resident);
    GRAFT_ASSIGN_OR_RETURN(Buffer copy, gpu_.Allocate(tensor.byte_size()));
    GRAFT_RETURN_IF_ERROR(
        resident != nullptr
            ? Copy(copy.get(), resident, tensor.byte_size())
            : Write(copy.get(), tensor.data(), tensor.byte_size()));
    return copy;
  }

  // `column` is the length of one if the copy is stored by column, else 0.
  template <class Make>
  absl::StatusOr<Buffer> Remembered(const Tensor& tensor, int64_t column,
                                    Make make) {
    std::weak_ptr<void>& known =
        shared_[{tensor.identity(), tensor.dtype(), tensor.size(), column}];
    if (Buffer buffer = known.lock()) return buffer;
    GRAFT_ASSIGN_OR_RETURN(const Buffer copy, make());
    // Holding the tensor keeps its address from standing for other data.
    Buffer buffer(std::make_shared<std::pair<Buffer, Tensor>>(copy, tensor),
                  copy.get());
    known = buffer;
    return buffer;
  }

  Gpu& gpu_;
  Queue queue_;
  std::map<std::tuple<const void*, DType, int64_t, int64_t>,
           std::weak_ptr<void>>
      shared_;
  Blas blas_;
  mutable Cudnn cudnn_{gpu_};
  std::weak_ptr<void> workspace_;
  int64_t workspace_bytes_ = 0;
};

// A program with live symbols is recorded once. The recording ends by
// advancing them on the device, so the next launch is only a replay. On a
// caller's stream, or if it runs in buckets, any other is recorded when its
// sizes and addresses recur.
class CudaExecutable : public Executable {
 public:
  CudaExecutable(CudaDevice& device, const Program& program,
                 std::vector<void*> buffers)
      : device_(device), program_(program), buffers_(std::move(buffers)) {}

  absl::Status Prepare() {
    GRAFT_ASSIGN_OR_RETURN(sizes_,
                           device_.Allocate(std::ssize(program_.symbols) *
                                            int64_t{sizeof(Int64)}));
    GRAFT_ASSIGN_OR_RETURN(fault_, device_.Allocate(sizeof(Fault)));
    context_ = {{.gpu = &device_.gpu(),
                 .stream = device_.stream(),
                 .fault = static_cast<Fault*>(fault_.get())},
                buffers_,
                static_cast<Int64*>(sizes_.get())};
    context_.peers = device_.communicator();
    std::vector<KernelSource> sources;
    int64_t workspace_bytes = 0;
    replayable_ = !program_.live.empty();
    for (const Instruction& instruction : program_.instructions) {
      Launcher& launcher = launchers_.emplace_back();
      GRAFT_ASSIGN_OR_RETURN(
          launcher, In(instruction.label,
                       MakeLauncher(instruction, program_, device_.gpu().info(),
                                    device_.cudnn())));
      workspace_bytes = std::max(workspace_bytes, launcher.workspace_bytes);
      if (launcher.kept_bytes > 0 && launcher.keeper == &instruction) {
        GRAFT_ASSIGN_OR_RETURN(kept_[&instruction],
                               device_.Allocate(launcher.kept_bytes));
      }
      collectives_ += instruction.IsCollective() ? 1 : 0;
      if (launcher.uses_blas) {
        GRAFT_ASSIGN_OR_RETURN(context_.blas, device_.OpenBlas());
      }
      first_kernel_.push_back(sources.size());
      for (KernelSource& source : std::exchange(launcher.sources, {}))
        sources.push_back(std::move(source));
      replayable_ = replayable_ && launcher.replayable;
    }
    first_kernel_.push_back(sources.size());
    for (const std::string& name : program_.live) {
      if (program_.symbols.contains(name))
        live_positions_.push_back(SymbolPosition(program_, name));
    }
    if (!live_positions_.empty())
      sources.push_back(AdvanceSource(live_positions_));
    GRAFT_ASSIGN_OR_RETURN(workspace_, device_.Workspace(workspace_bytes));
    context_.workspace = workspace_.get();
    GRAFT_ASSIGN_OR_RETURN(kernels_, device_.gpu().Load(sources));
    return absl::OkStatus();
  }

  absl::Status Launch(const SymbolValues& sizes) override {
    const Gpu::Scope scope(device_.gpu());
    GRAFT_ASSIGN_OR_RETURN(std::vector<Int64> values, SendSizes(sizes));
    const Queue& queue = device_.order();
    const bool replays =
        !queue.is_captured() &&
        (!program_.live.empty()
             ? replayable_
             : (queue.is_lent() || program_.traits.in_buckets) &&
                   launchers_.size() >= kFewestToReplay);
    GRAFT_RETURN_IF_ERROR(replays ? Replay(sizes, values)
                                  : LaunchInstructions(sizes));
    for (const int64_t position : live_positions_) ++values[position];
    // The caller's replays write the sizes too, at times that are not known.
    was_captured_ = was_captured_ || queue.is_captured();
    if (!was_captured_) on_device_ = std::move(values);
    return absl::OkStatus();
  }

  void Rebind(int buffer, void* address) override {
    buffers_[buffer] = address;
  }

  absl::Status Wait() override {
    Fault fault;
    GRAFT_RETURN_IF_ERROR(device_.Read(&fault, fault_.get(), sizeof(fault)));
    if (fault.instruction == 0) return absl::OkStatus();
    GRAFT_RETURN_IF_ERROR(device_.Zero(fault_.get(), sizeof(fault)));
    return IndexError(program_.instructions[fault.instruction - 1], fault);
  }

  int64_t recordings() const override { return recordings_; }

  // Launches overlap, so an instruction's time is what it adds to the
  // instructions before it.
  absl::StatusOr<std::vector<double>> Profile(
      const SymbolValues& sizes) override {
    const Gpu& gpu = device_.gpu();
    const Gpu::Scope scope(gpu);
    GRAFT_RETURN_IF_ERROR(SendSizes(sizes).status());
    std::vector<double> times;
    double before = 0;
    for (const Instruction& instruction : program_.instructions) {
      if (instruction.commits) break;
      GRAFT_ASSIGN_OR_RETURN(const Recording first_steps,
                             gpu.Record(context_.stream, [&] {
                               return LaunchFirst(times.size() + 1, sizes);
                             }));
      double best = std::numeric_limits<double>::infinity();
      for (int run = 0; run < kProfileRuns; ++run) {
        GRAFT_ASSIGN_OR_RETURN(const double time,
                               gpu.Time(first_steps, context_.stream));
        best = std::min(best, time);
      }
      times.push_back(best - std::exchange(before, best));
    }
    GRAFT_RETURN_IF_ERROR(Wait());
    return times;
  }

  absl::Status Trace(const SymbolValues& sizes, Look look) override {
    const Gpu::Scope scope(device_.gpu());
    GRAFT_RETURN_IF_ERROR(SendSizes(sizes).status());
    for (size_t i = 0;
         i < launchers_.size() && !program_.instructions[i].commits; ++i) {
      GRAFT_RETURN_IF_ERROR(LaunchOne(i, sizes));
      GRAFT_RETURN_IF_ERROR(look(i, buffers_));
    }
    return Wait();
  }

 private:
  static constexpr int kProfileRuns = 3;
  // Fewer launches are quicker one by one.
  static constexpr size_t kFewestToReplay = 4;
  // A caller's allocator hands out a few addresses in turn.
  static constexpr size_t kMostRecordings = 8;
  static constexpr size_t kMostBuckets = 256;

  struct Occasion {
    std::vector<Int64> sizes;
    std::vector<void*> buffers;
    Recording recording;  // Null if it has come only once.
  };

  absl::StatusOr<std::vector<Int64>> SendSizes(const SymbolValues& sizes) {
    GRAFT_ASSIGN_OR_RETURN(context_.stream, device_.order().Next());
    std::vector<Int64> values;
    for (const auto& [name, range] : program_.symbols)
      values.push_back(sizes.at(name));
    if (device_.is_captured()) {
      // A size fits the low word.
      for (size_t i = 0; i < values.size(); ++i) {
        GRAFT_RETURN_IF_ERROR(device_.gpu().SetWord(
            context_.sizes + i, static_cast<uint32_t>(values[i]),
            context_.stream));
      }
      on_device_.clear();
    } else if (values != std::exchange(on_device_, {})) {
      GRAFT_RETURN_IF_ERROR(
          device_.Write(context_.sizes, values.data(),
                        std::ssize(values) * int64_t{sizeof(Int64)}));
    }
    return values;
  }

  absl::Status LaunchOne(size_t i, const SymbolValues& sizes) {
    context_.instruction = static_cast<int>(i + 1);
    context_.kernels = std::span(kernels_).subspan(
        first_kernel_[i], first_kernel_[i + 1] - first_kernel_[i]);
    const Launcher& launcher = launchers_[i];
    context_.kept =
        launcher.kept_bytes > 0 ? kept_.at(launcher.keeper).get() : nullptr;
    const Instruction& instruction = program_.instructions[i];
    const auto launch = [&] {
      return In(instruction.label, launcher.launch(context_, sizes));
    };
    if (!instruction.IsCollective()) return launch();
    GRAFT_ASSIGN_OR_RETURN(const bool recorded,
                           device_.gpu().IsRecording(context_.stream));
    return recorded ? launch() : context_.peers->QueueTogether(1, launch);
  }

  absl::Status LaunchFirst(size_t instructions, const SymbolValues& sizes) {
    for (size_t i = 0; i < instructions; ++i)
      GRAFT_RETURN_IF_ERROR(LaunchOne(i, sizes));
    return absl::OkStatus();
  }

  absl::Status LaunchInstructions(const SymbolValues& sizes) {
    GRAFT_RETURN_IF_ERROR(LaunchFirst(launchers_.size(), sizes));
    if (live_positions_.empty()) return absl::OkStatus();
    return device_.gpu().Launch(kernels_.back(), 1,
                                InstructionParams{.sizes = context_.sizes},
                                context_.stream, Ordering::kOverlapsPrevious);
  }

  absl::Status Replay(const SymbolValues& sizes, std::vector<Int64> fixed) {
    for (const int64_t position : live_positions_) fixed[position] = 0;
    const auto found = std::ranges::find_if(occasions_, [&](const Occasion& o) {
      return o.sizes == fixed && o.buffers == buffers_;
    });
    if (found != occasions_.end()) {
      occasions_.splice(occasions_.begin(), occasions_, found);
    } else {
      if (occasions_.size() ==
          (program_.traits.in_buckets ? kMostBuckets : kMostRecordings))
        occasions_.pop_back();
      occasions_.push_front({std::move(fixed), buffers_});
      if (program_.live.empty()) return LaunchInstructions(sizes);
    }
    Recording& recording = occasions_.front().recording;
    // A caller's stream may be one that cannot be captured.
    const StreamHandle stream = context_.stream;
    if (recording == nullptr) {
      context_.stream = device_.stream();
      GRAFT_ASSIGN_OR_RETURN(recording,
                             device_.gpu().Record(context_.stream, [&] {
                               return LaunchInstructions(sizes);
                             }));
      ++recordings_;
    }
    const auto replay = [&] { return device_.gpu().Replay(recording, stream); };
    return collectives_ > 0
               ? context_.peers->QueueTogether(collectives_, replay)
               : replay();
  }

  CudaDevice& device_;
  const Program& program_;
  std::vector<void*> buffers_;
  Buffer sizes_;
  Buffer fault_;
  Buffer workspace_;
  std::map<const Instruction*, Buffer> kept_;
  LaunchContext context_;
  std::vector<Launcher> launchers_;
  std::vector<size_t> first_kernel_;  // Of each instruction, and their end.
  std::vector<Kernel> kernels_;
  std::vector<Int64>
      on_device_;  // What `sizes_` holds once queued work is done.
  std::vector<int64_t> live_positions_;  // Among those.
  bool replayable_ = false;
  bool was_captured_ = false;
  std::list<Occasion> occasions_;  // The latest first.
  int64_t recordings_ = 0;
  int64_t collectives_ = 0;
};

absl::StatusOr<std::unique_ptr<Executable>> CudaDevice::Compile(
    const Program& program, std::vector<void*> buffers) {
  auto executable =
      std::make_unique<CudaExecutable>(*this, program, std::move(buffers));
  GRAFT_RETURN_IF_ERROR(executable->Prepare());
  return executable;
}

}  // namespace

std::unique_ptr<Device> DeviceOn(Gpu& gpu, std::shared_ptr<void> stream) {
  return std::make_unique<CudaDevice>(
      gpu, std::static_pointer_cast<CUstream_st>(std::move(stream)));
}

absl::StatusOr<std::unique_ptr<Device>> OpenDevice(int ordinal, int as_sm) {
  GRAFT_ASSIGN_OR_RETURN(Gpu* const gpu, Gpu::Open(ordinal, as_sm));
  GRAFT_ASSIGN_OR_RETURN(auto stream, gpu->NewStream());
  return DeviceOn(*gpu, std::move(stream));
}

}  // namespace graft::cuda
