// One phase of a graph, compiled for a device, with its weights and arena.
#pragma once

#include <memory>
#include <vector>

#include "graft/backends/device.h"
#include "graft/lowering/lowering.h"
#include "graft/passes/pipeline.h"
#include "graft/runtime/kernel_choice.h"

namespace graft {

// The passes with the built-in kernels, for this device alone. `fuse` gives the
// request, the phases and the fusions.
Pipeline PipelineFor(const DeviceInfo& device, FuseOptions fuse = {},
                     PassObserver observer = nullptr);

class Plan {
 public:
  // `externals` are the buffers that `layout` refers to. The device must
  // outlive the plan.
  static absl::StatusOr<std::unique_ptr<Plan>> Create(
      const Specialised& phase, LoweringOptions layout,
      std::vector<Buffer> externals, Device& device);

  absl::Status Admits(const SymbolValues& sizes) const {
    return program_.Admits(sizes);
  }
  // Refuses sizes that the plan does not admit before it queues anything.
  absl::Status Launch(const SymbolValues& sizes);
  void Rebind(int buffer, void* address) {
    executable_->Rebind(buffer, address);
  }
  // Whether it has indices, so that Wait may have a bad one to report.
  bool can_fault() const { return can_fault_; }
  absl::Status Wait() { return executable_->Wait(); }

  absl::StatusOr<std::vector<double>> Profile(const SymbolValues& sizes) {
    return executable_->Profile(sizes);
  }
  absl::Status Trace(const SymbolValues& sizes, Executable::Look look) {
    return executable_->Trace(sizes, look);
  }

  const Program& program() const { return program_; }
  int fused_sites() const { return fused_sites_; }
  const std::vector<Remark>& fusions() const { return fusions_; }
  const std::vector<Replacement>& replacements() const { return replacements_; }
  int64_t recordings() const { return executable_->recordings(); }

 private:
  Plan() = default;

  Program program_;
  std::vector<Buffer> buffers_;
  std::unique_ptr<Executable> executable_;
  Communicator* peers_ = nullptr;
  bool can_fault_ = false;
  int fused_sites_ = 0;
  std::vector<Remark> fusions_;
  std::vector<Replacement> replacements_;
};

// Room for a tensor of this type at the largest sizes in `ranges`.
absl::StatusOr<int64_t> BytesFor(const Type& type, const SymbolRanges& ranges);
absl::StatusOr<Buffer> AllocateFor(Device& device, const Type& type,
                                   const SymbolRanges& ranges);

}  // namespace graft
