// Launches packed attention: a prologue that checks the indices and deals out
// the work, then flash kernels for the short and for the long requests.
#pragma once

#include <optional>

#include "graft/backends/calls/varlen_call.h"
#include "graft/backends/cuda/flash/flash.h"

namespace graft::cuda {

class VarlenPlan {
 public:
  // It serves every call that differs from this one only in smaller sizes or
  // better alignment. It needs no GPU. The call's kernel takes the long
  // requests.
  VarlenPlan(const attention::VarlenCall& packed, const GpuLimits& limits);

  // The kernels that Launch takes, in its order.
  std::vector<KernelSource> Sources() const;
  int64_t workspace_bytes() const { return workspace_bytes_; }

  // The workspace is aligned to 256 bytes and may hold anything. A bad index is
  // left there for ReadVarlenStatus, and in `report.fault` if that is set.
  absl::Status Launch(const Gpu& gpu, std::span<const Kernel> kernels,
                      attention::VarlenCall packed, void* workspace,
                      const FlashScratch& report, StreamHandle stream) const;

 private:
  // The launch for the requests whose query counts are in one range.
  struct Class {
    FlashConfig config;
    PieceRule rule;
    int partial_rows = 0;
    bool merges_apart = false;
    int64_t pieces_offset = 0;
  };

  void AddClass(attention::Call call, int min_queries, int max_queries,
                const FlashOptions& options, const GpuLimits& limits);
  int64_t Reserve(int64_t bytes);

  std::vector<Class> classes_;
  DType cache_dtype_;
  bool appends_;
  bool copies_;
  int64_t counters_ = 0;
  int64_t partial_bytes_ = 0;
  int64_t counters_offset_ = 0;
  int64_t partials_offset_ = 0;
  int64_t staging_offset_ = 0;
  int64_t workspace_bytes_ = 0;
};

// Waits for the stream; the verdict of the last call that used the workspace.
absl::Status ReadVarlenStatus(const Gpu& gpu, const void* workspace,
                              StreamHandle stream);

KernelSource RmsNormSource(DType dtype);
// On [tokens, heads, d].
absl::Status LaunchRmsNorm(Gpu& gpu, const TensorRef& input,
                           const TensorRef& gain, double epsilon,
                           const TensorRef& output, StreamHandle stream);

}  // namespace graft::cuda
