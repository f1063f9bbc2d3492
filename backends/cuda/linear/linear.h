// Chooses, compiles and launches the linear attention kernels.
#pragma once

#include <vector>

#include "graft/backends/calls/call.h"
#include "graft/backends/cuda/context/gpu.h"
#include "graft/backends/cuda/linear/launch.h"

namespace graft::cuda {

// Overrides for the tuning sweep; 0 leaves a choice to the model.
struct LinearTuning {
  int channels = 0;
  int stages = 0;
  int resident = 0;
  double opening_share = 0;
};

class LinearPlan {
 public:
  // It serves every call that differs from this one only in smaller sizes or
  // better alignment. It needs no GPU.
  LinearPlan(const attention::LinearCall& call, const GpuLimits& limits,
             const LinearTuning& tuning = {});

  // The kernels that Launch takes, in its order.
  std::vector<KernelSource> Sources() const;
  int64_t workspace_bytes() const { return workspace_bytes_; }

  // The workspace is aligned to 16 bytes, and may hold anything.
  absl::Status Launch(const Gpu& gpu, std::span<const Kernel> kernels,
                      const attention::LinearCall& call, void* workspace,
                      StreamHandle stream) const;

 private:
  enum class Method : uint8_t { kWarpgroups, kChunks, kTokens };

  void ChooseWarpgroups(const GpuLimits& limits, const LinearTuning& tuning);
  void ChooseChunks(const GpuLimits& limits, const LinearTuning& tuning);
  void ChooseTokens();
  int SharedBytes() const;
  int threads() const;
  int chunk() const;
  int terms() const;
  int64_t shares() const { return CeilDiv(value_dim_, channels_); }
  int pitch() const { return (value_dim_ + 8) / 8 * 8; }
  LinearLaunch Cut(const attention::LinearParams& p) const;

  DType dtype_;
  int head_dim_;
  int value_dim_;
  int copy_bytes_;
  bool vector_output_;
  bool grouped_;
  double opening_share_;
  Method method_ = Method::kTokens;
  int features_ = 0;  // The head dim, padded.
  int channels_ = 0;  // Of the values, in one block.
  int stages_ = 1;
  int resident_ = 1;  // Blocks on a multiprocessor.
  int64_t slots_ = 0;
  int64_t workspace_bytes_ = 0;
};

}  // namespace graft::cuda
