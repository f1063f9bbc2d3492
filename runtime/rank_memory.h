// A rank's share of a model: whether it fits its device, and reading it.
#pragma once

#include <span>

#include "graft/ir/graph.h"
#include "graft/ir/support/file.h"

namespace graft {

// Those that the graphs share count once.
int64_t WeightBytes(std::span<const Graph* const> graphs);

absl::Status CheckRoomOfRank(int ranks, int64_t weight_bytes,
                             int64_t state_bytes, int64_t room);

// The graph's own weights, if there are files that still hold them.
absl::Status ReadShard(Graph graph, const InputFiles* files);

}  // namespace graft
