// Turns a run of a graph with control ops into runs of straight ones.
#pragma once

#include <memory>
#include <vector>

#include "graft/ir/graph.h"
#include "graft/runtime/devices.h"

namespace graft {

// A stage at the sizes that it had when it first ran, with its inputs then.
struct TracedStage {
  Graph graph;
  TensorMap inputs;
};

// The stages that these inputs reach, with arm 0 everywhere.
absl::StatusOr<std::vector<TracedStage>> TraceStages(
    const Graph& graph, const TensorMap& inputs,
    const std::shared_ptr<Device>& device);

}  // namespace graft
