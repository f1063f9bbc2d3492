#include "graft/backends/cpu/cpu_device.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "graft/backends/catalog.h"
#include "graft/backends/cpu/kernels.h"
#include "graft/ir/support/status.h"

namespace graft::cpu {
namespace {

struct StepRunner {
  using Result = std::optional<BadIndex>;

  Inputs in;
  const TensorRef& out;
  const SymbolValues& sizes;

  Result operator()(const Reshape&) const { return Copy(in[0], out), Result(); }
  Result operator()(const Size& op) const {
    return Count(op.value.Evaluate(sizes).value_or(0), out), Result();
  }
  Result operator()(const Iota&) const { return Count(0, out), Result(); }
  Result operator()(const Cast&) const {
    return CastElements(in[0], out), Result();
  }
  Result operator()(const Elementwise& op) const {
    return Apply(op.fn, in, out), Result();
  }
  Result operator()(const Gather& op) const { return Pick(op, in, out); }
  Result operator()(const Reduce& op) const {
    return ReduceRows(op.kind, in[0], out), Result();
  }
  Result operator()(const CumSum&) const {
    return SumUpRows(in[0], out), Result();
  }
  Result operator()(const Softmax&) const {
    return SoftmaxRows(in[0], out), Result();
  }
  Result operator()(const MatMul&) const {
    return Multiply(in[0], in[1], out), Result();
  }
  Result operator()(const Attention& op) const {
    return Attend(attention::MakeCall(op, in, out, sizes));
  }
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
      if (const auto bad =
              std::visit(StepRunner{inputs, output, sizes}, step.op))
        fault_ = IndexError(step, bad->index, bad->extent);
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

 private:
  DeviceInfo info_ = CpuInfo();
  std::shared_ptr<int64_t> allocated_ = std::make_shared<int64_t>(0);
};

}  // namespace

std::unique_ptr<Device> OpenDevice() { return std::make_unique<CpuDevice>(); }

}  // namespace graft::cpu
