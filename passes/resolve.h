#pragma once

#include "graft/ir/graph.h"
#include "graft/passes/gate.h"
#include "graft/passes/phase.h"

namespace graft {

struct Resolved {
  Graph graph;
  int fused_sites = 0;
};

// The symbols whose range is a single value.
std::map<std::string, Dim> FixedSymbols(const SymbolRanges& ranges);

// A copy for one phase on one device, with no Branch left. Arm 1 is inlined
// where it was chosen and one of `kernels` admits it here; arm 0 elsewhere. An
// attention op that remains names its kernel; other fast ops are decomposed,
// but for dequantize, which FuseKernels looks for. Sizes that the phase fixes
// become constants.
absl::StatusOr<Resolved> ResolveBranches(
    const Graph& graph, const Phase& phase, const DeviceInfo& device,
    const std::vector<KernelEnvelope>& kernels);

}  // namespace graft
