#include "graft/backends/cpu/cpu_device.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "graft/backends/calls/kernel_call.h"
#include "graft/backends/catalog.h"
#include "graft/backends/cpu/executable.h"
#include "graft/backends/cpu/flash/attention.h"
#include "graft/backends/cpu/flash/backward.h"
#include "graft/backends/cpu/linear/linear_attention.h"
#include "graft/backends/cpu/ops/ops.h"
#include "graft/backends/cpu/vector/tasks.h"
#include "graft/ir/support/status.h"

namespace graft::cpu {
namespace {

// Maps the pages of a file now, and not in the first run.
void Touch(std::string_view bytes) {
  constexpr int64_t kPage = 4096;
  constexpr double kFaultWork = 1e4;
  RunRanges(std::ssize(bytes) / kPage, kFaultWork, 1,
            [&](int64_t begin, int64_t end) {
              const volatile char* data = bytes.data();
              for (int64_t page = begin; page < end; ++page) data[page * kPage];
            });
}

int64_t WorkspaceOf(const attention::Call&) { return 0; }
int64_t WorkspaceOf(const attention::LinearCall&) { return 0; }
int64_t WorkspaceOf(const attention::RecurrentCall&) { return 0; }
int64_t WorkspaceOf(const attention::VarlenCall&) {
  return sizeof(attention::Fault);
}
int64_t WorkspaceOf(const attention::BackwardCall& call) {
  return BackwardWorkspaceBytes(call);
}

void RunCall(const attention::Call& call, void*) { Attend(call); }
void RunCall(const attention::LinearCall& call, void*) { AttendLinearly(call); }
void RunCall(const attention::RecurrentCall& call, void*) {
  AttendLinearly(call);
}
void RunCall(const attention::VarlenCall& call, void* workspace) {
  *static_cast<attention::Fault*>(workspace) = AttendPacked(call);
}
void RunCall(const attention::BackwardCall& call, void* workspace) {
  AttendBackward(call, workspace);
}

class CpuDevice : public Device {
 public:
  const DeviceInfo& info() const override { return info_; }
  DeviceCounts counts() const override { return counts_; }

  absl::StatusOr<Buffer> Allocate(int64_t bytes) override {
    const int64_t room = Room();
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

  absl::StatusOr<int64_t> FreeBytes() const override { return Room(); }

  absl::StatusOr<Buffer> Share(const Tensor& tensor) override {
    Touch(tensor.bytes());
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

  absl::Status Copy(void* to, const void* from, int64_t bytes) override {
    return Write(to, from, bytes);
  }

  absl::Status Zero(void* to, int64_t bytes) override {
    std::memset(to, 0, bytes);
    return absl::OkStatus();
  }

  absl::StatusOr<std::unique_ptr<Executable>> Compile(
      const Program& program, std::vector<void*> buffers) override {
    return MakeExecutable(program, buffers, communicator());
  }

  absl::StatusOr<KernelPlan> Plan(const KernelCall& call) const override {
    return std::visit(
        [&]<class Family>(const Family& planned) {
          return KernelPlan(call.kernel, WorkspaceOf(planned),
                            [](const Bindings& bound, Stream) {
                              RunCall(bound.call->As<Family>(),
                                      bound.workspace);
                              return absl::OkStatus();
                            });
        },
        call.of);
  }

  absl::Status ReadStatus(const void* workspace, Stream) override {
    const auto& fault = *static_cast<const attention::Fault*>(workspace);
    return fault.instruction == 0 ? absl::OkStatus()
                                  : attention::Explain(fault);
  }

  absl::Status RmsNorm(const TensorRef& input, const TensorRef& gain,
                       double epsilon, const TensorRef& output,
                       Stream) override {
    cpu::RmsNorm(input, gain, epsilon, output);
    return absl::OkStatus();
  }

 private:
  int64_t Room() const {
    return sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE) - *allocated_;
  }

  DeviceInfo info_ = CpuInfo();
  DeviceCounts counts_;
  std::shared_ptr<int64_t> allocated_ = std::make_shared<int64_t>(0);
};

}  // namespace

std::unique_ptr<Device> OpenDevice() { return std::make_unique<CpuDevice>(); }

}  // namespace graft::cpu
