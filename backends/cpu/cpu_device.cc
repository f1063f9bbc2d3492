#include "graft/backends/cpu/cpu_device.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "graft/backends/catalog.h"
#include "graft/backends/cpu/flash/backward.h"
#include "graft/backends/cpu/kernels.h"
#include "graft/backends/cpu/sample.h"
#include "graft/ir/support/status.h"

namespace graft::cpu {
namespace {

class StepRunner {
 public:
  StepRunner(const Step& step, Inputs in, const TensorRef& out,
             const SymbolValues& sizes)
      : step_(step), in_(in), out_(out), sizes_(sizes) {}

  void operator()(const Reshape&) const { Copy(in_[0], out_); }
  void operator()(const Size& op) const {
    Count(op.value.Evaluate(sizes_).value_or(0), out_);
  }
  void operator()(const Iota&) const { Count(0, out_); }
  void operator()(const Cast&) const { CastElements(in_[0], out_); }
  void operator()(const Elementwise& op) const { Apply(op.fn, in_, out_); }
  void operator()(const Gather& op) { Note(Pick(op, in_, out_)); }
  void operator()(const Scatter& op) { Note(Put(op, in_[0], in_[1], out_)); }
  void operator()(const TopK&) const { RankRows(in_[0], out_); }
  void operator()(const Reduce& op) const { ReduceRows(op.kind, in_[0], out_); }
  void operator()(const CumSum&) const { SumUpRows(in_[0], out_); }
  void operator()(const Softmax&) const { SoftmaxRows(in_[0], out_); }
  void operator()(const MatMul&) const { Multiply(in_[0], in_[1], out_); }
  void operator()(const Attention& op) {
    Note(Attend(attention::MakeCall(op, in_, out_, sizes_)));
  }

  void operator()(const VarlenAttention& op) {
    const absl::StatusOr<attention::VarlenCall> packed =
        attention::MakeStepCall(op, in_, out_);
    status_ = In(step_.label, packed.status());
    if (packed.ok()) Note(AttendPacked(*packed));
  }

  void operator()(const LinearAttention& op) const {
    AttendLinearly(attention::MakeCall(op, in_, out_));
  }

  void operator()(const Sample& op) const {
    SampleRows(in_, op.offset.Evaluate(sizes_).value_or(0), out_);
  }

  void operator()(const Fused&) {
    status_ = Internal("{}: the CPU runs no fused step", step_.label);
  }

  const absl::Status& status() const { return status_; }

 private:
  void Note(const attention::Fault& fault) {
    if (fault.step != 0) status_ = IndexError(step_, fault);
  }

  const Step& step_;
  Inputs in_;
  const TensorRef& out_;
  const SymbolValues& sizes_;
  absl::Status status_;
};

class CpuExecutable : public Executable {
 public:
  CpuExecutable(const Program& program, std::vector<void*> buffers)
      : program_(program), buffers_(std::move(buffers)) {}

  absl::Status Launch(const SymbolValues& sizes) override {
    std::vector<TensorRef> inputs;
    for (size_t i = 0; i < program_.steps.size() && fault_.ok(); ++i) {
      const Step& step = program_.steps[i];
      const TensorRef output = step.output.Resolve(buffers_, sizes);
      if (output.size() == 0) continue;
      inputs.clear();
      for (const View& input : step.inputs)
        inputs.push_back(input.Resolve(buffers_, sizes));
      StepRunner runner(step, inputs, output, sizes);
      std::visit(runner, step.op);
      fault_ = runner.status();
    }
    return absl::OkStatus();
  }

  absl::Status Wait() override {
    return std::exchange(fault_, absl::OkStatus());
  }

 private:
  const Program& program_;
  std::vector<void*> buffers_;
  absl::Status fault_;
};

class CpuDevice : public Device {
 public:
  const DeviceInfo& info() const override { return info_; }
  DeviceCounts counts() const override { return counts_; }

  absl::StatusOr<Buffer> Allocate(int64_t bytes) override {
    const int64_t room =
        sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE) - *allocated_;
    const auto size = static_cast<size_t>(std::max<int64_t>(bytes, 1));
    // Mapped pages are zero, and cost nothing until they are touched.
    void* data = bytes > room ? MAP_FAILED
                              : mmap(nullptr, size, PROT_READ | PROT_WRITE,
                                     MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data == MAP_FAILED)
      return ResourceExhausted(
          "cannot allocate {} bytes on the CPU, which has {} left", bytes,
          room);
    *allocated_ += bytes;
    ++counts_.allocations;
    return Buffer(data, [size, bytes, allocated = allocated_](void* p) {
      munmap(p, size);
      *allocated -= bytes;
    });
  }

  absl::StatusOr<Buffer> Share(const Tensor& tensor) override {
    return Buffer(std::make_shared<Tensor>(tensor),
                  const_cast<void*>(tensor.data()));
  }

  absl::Status Write(void* to, const void* from, int64_t bytes) override {
    if (bytes > 0) std::memcpy(to, from, bytes);
    return absl::OkStatus();
  }

  absl::Status Read(void* to, const void* from, int64_t bytes) override {
    return Write(to, from, bytes);
  }

  absl::Status Zero(void* to, int64_t bytes) override {
    std::memset(to, 0, bytes);
    return absl::OkStatus();
  }

  absl::StatusOr<std::unique_ptr<Executable>> Compile(
      const Program& program, std::vector<void*> buffers) override {
    return std::make_unique<CpuExecutable>(program, std::move(buffers));
  }

  int64_t WorkspaceBytes(const attention::VarlenCall&) const override {
    return sizeof(attention::Fault);
  }

  int64_t WorkspaceBytes(const attention::Call&) const override { return 0; }
  int64_t WorkspaceBytes(const attention::LinearCall&) const override {
    return 0;
  }

  int64_t WorkspaceBytes(const attention::BackwardCall& call) const override {
    return BackwardWorkspaceBytes(call);
  }

  absl::Status Attend(const attention::BackwardCall& call, void* workspace,
                      Stream) override {
    AttendBackward(call, workspace);
    return absl::OkStatus();
  }

  absl::Status Attend(const attention::Call& call, void*, Stream) override {
    cpu::Attend(call);
    return absl::OkStatus();
  }

  absl::Status Attend(const attention::LinearCall& call, void*,
                      Stream) override {
    AttendLinearly(call);
    return absl::OkStatus();
  }

  absl::Status AttendPacked(const attention::VarlenCall& packed,
                            void* workspace, Stream) override {
    *static_cast<attention::Fault*>(workspace) = cpu::AttendPacked(packed);
    return absl::OkStatus();
  }

  absl::Status ReadStatus(const void* workspace, Stream) override {
    const auto& fault = *static_cast<const attention::Fault*>(workspace);
    return fault.step == 0 ? absl::OkStatus() : attention::Explain(fault);
  }

  absl::Status RmsNorm(const TensorRef& input, const TensorRef& gain,
                       double epsilon, const TensorRef& output,
                       Stream) override {
    cpu::RmsNorm(input, gain, epsilon, output);
    return absl::OkStatus();
  }

 private:
  DeviceInfo info_ = CpuInfo();
  DeviceCounts counts_;
  std::shared_ptr<int64_t> allocated_ = std::make_shared<int64_t>(0);
};

}  // namespace

std::unique_ptr<Device> OpenDevice() { return std::make_unique<CpuDevice>(); }

}  // namespace graft::cpu
