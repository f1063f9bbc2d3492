// Cuts a graph into straight ones, at its control ops.
#pragma once

#include <absl/status/statusor.h>

#include <vector>

#include "graft/ir/graph.h"

namespace graft {

// Work that a device does without the host, and what the host does next.
struct Stage {
  Graph graph;  // It has no results if there is no such work.
  // The whole graph's values that its parameters and results stand for.
  std::vector<Value> inputs;
  std::vector<Value> outputs;
  std::vector<int> controls;  // Its nodes that run after it.
};

// There are as few stages as the control ops allow, and an op is in the first
// that needs it. Constants and layout ops are in each that does. The last stage
// gives the graph's results; of a straight graph it is all.
absl::StatusOr<std::vector<Stage>> SplitIntoStages(const Graph& graph);

// The graphs of the stages of every scope.
absl::StatusOr<std::vector<Graph>> StraightParts(const Graph& graph);

// The size that an integer or boolean scalar is, if that needs no device. No
// stage gives such a value just to steer a control op.
std::optional<Dim> KnownToHost(const Region& region, Value value);

// How many of a control op's first operands steer it.
int SteeringOperands(const Node& control);

}  // namespace graft
