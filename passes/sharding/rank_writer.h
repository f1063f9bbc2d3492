#pragma once

#include "graft/passes/sharding/planner.h"
#include "graft/passes/sharding/tensor_parts.h"

namespace graft::sharding {

// The graph of one rank, by a plan.
absl::StatusOr<Graph> WriteRank(const Graph& graph, const Weights& weights,
                                const ShardPlan& plan,
                                const ShardOptions& options, int rank,
                                TensorParts& parts);

}  // namespace graft::sharding
