// Estimated run times in microseconds; empty where something is unknown.
#pragma once

#include <optional>

#include "graft/ir/graph.h"
#include "graft/passes/gate.h"

namespace graft {

std::optional<double> FusedCost(const AttentionProblem& problem,
                                const KernelEnvelope& kernel,
                                const DeviceInfo& device);

// A region of primitives, run one launch for each node that moves data.
std::optional<double> DecomposedCost(const Region& region,
                                     const SymbolValues& sizes,
                                     const DeviceInfo& device);

}  // namespace graft
