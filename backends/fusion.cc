#include "graft/backends/fusion.h"

#include "graft/backends/catalog.h"

namespace graft {
namespace {

// The tensor cores take both half types.
constexpr int kHalfProductsSince = 80;

double BandwidthShare(Fused::Kind kind) {
  // What `graft bench step --profile` shows on an H100.
  if (kind == Fused::Kind::kProjection || kind == Fused::Kind::kAppend ||
      kind == Fused::Kind::kRecurrence)
    return 0.9;
  // An addmm is the library's product, as in arm 0. The rest are generated.
  return kind == Fused::Kind::kAddmm ? 1 : 0.6;
}

}  // namespace

std::vector<FusedKernel> BuiltinFusedKernels() {
  std::vector<FusedKernel> kernels;
  for (size_t i = 0; i < EnumNames(Fused::Kind{}).size(); ++i) {
    const auto kind = static_cast<Fused::Kind>(i);
    if (kind == Fused::Kind::kPackedProduct ||
        kind == Fused::Kind::kExpertProduct) {
      kernels.push_back({.name = "cpu_" + std::string(Name(kind)),
                         .kind = kind,
                         .backend = Backend::kCpu,
                         .bandwidth_share = 1,
                         .integers = true});
      kernels.push_back({.name = std::string(Name(kind)),
                         .kind = kind,
                         .bandwidth_share = 1,
                         .integers = true,
                         .min_sm = kHalfProductsSince});
      continue;
    }
    if (kind == Fused::Kind::kProjection) {
      kernels.push_back({.name = std::string(Name(kind)),
                         .kind = kind,
                         .bandwidth_share = BandwidthShare(kind),
                         .max_rows = kMaxProjectionRows,
                         .by_column = true,
                         .min_sm = kHalfProductsSince});
    }
    kernels.push_back({.name = std::string(Name(kind)),
                       .kind = kind,
                       .bandwidth_share = BandwidthShare(kind),
                       .max_rows = kFewRows,
                       .by_column = true,
                       .attention_kernels = {std::string(kFlashDecode),
                                             std::string(kFlashGeneral),
                                             std::string(kRecurrenceTokens)}});
    kernels.push_back({.name = "cpu_region",
                       .kind = kind,
                       .backend = Backend::kCpu,
                       .max_rows = kFewRows,
                       .attention_kernels = {std::string(kCpuFlash),
                                             std::string(kCpuRecurrence)}});
  }
  kernels.push_back({.name = "cpu_chain",
                     .backend = Backend::kCpu,
                     .bandwidth_share = 1,
                     .rows_only = true});
  return kernels;
}

}  // namespace graft
