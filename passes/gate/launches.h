// What a region of a graph costs, launch by launch.
#pragma once

#include <optional>
#include <vector>

#include "graft/ir/graph.h"

namespace graft {

// What library products and generated kernels reach of a device's peaks.
inline constexpr double kLibraryShare = 0.6;

// The figures are NaN where a size is unknown.
struct LaunchWork {
  double bytes = 0;
  double flops = 0;
  bool tensor_cores = false;
};

// The launches that lowering makes of a region whose parameters are dense. With
// Fusion::kChains, a chain is one. A view is none, unless it must be copied.
std::vector<LaunchWork> LaunchesOf(const Region& region,
                                   const SymbolValues& sizes,
                                   const Fusions& fusions = {});

// In microseconds, at that share of the device's peaks; empty where something
// is unknown.
std::optional<double> CostOf(const std::vector<LaunchWork>& launches,
                             const DeviceInfo& device,
                             double share = kLibraryShare);

}  // namespace graft
