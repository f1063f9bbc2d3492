// Estimated run times in microseconds; empty where something is unknown.
#pragma once

#include <optional>

#include "graft/passes/gate.h"

namespace graft {

std::optional<double> FusedCost(const AttentionProblem& problem,
                                const KernelEnvelope& kernel,
                                const DeviceInfo& device);

}  // namespace graft
