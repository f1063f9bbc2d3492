#include "graft/backends/fusion.h"

#include "graft/backends/catalog.h"

namespace graft {

std::vector<FusedKernel> BuiltinFusedKernels() {
  // The first is what `graft bench step --profile` shows on an H100. The second
  // is the share of any generated kernel.
  constexpr double kStreamingShare = 0.9;
  constexpr double kGeneratedShare = 0.6;
  std::vector<FusedKernel> kernels;
  for (size_t i = 0; i < EnumNames(Fused::Kind{}).size(); ++i) {
    const auto kind = static_cast<Fused::Kind>(i);
    kernels.push_back({.name = std::string(Name(kind)),
                       .kind = kind,
                       .bandwidth_share = kind == Fused::Kind::kProjection
                                              ? kStreamingShare
                                              : kGeneratedShare,
                       .max_rows = kMaxProjectionRows,
                       .by_column = true,
                       .attention_kernels = {std::string(kFlashDecode),
                                             std::string(kFlashGeneral)}});
    kernels.push_back({.name = "cpu_region",
                       .kind = kind,
                       .backend = Backend::kCpu,
                       .max_rows = kMaxProjectionRows,
                       .attention_kernels = {std::string(kCpuFlash)}});
  }
  kernels.push_back({.name = "cpu_chain",
                     .backend = Backend::kCpu,
                     .bandwidth_share = 1,
                     .rows_only = true});
  return kernels;
}

}  // namespace graft
