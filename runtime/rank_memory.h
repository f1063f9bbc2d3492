// Whether a rank's share of a model fits its device.
#pragma once

#include <span>

#include "graft/ir/graph.h"

namespace graft {

// Those that the graphs share count once.
int64_t WeightBytes(std::span<const Graph* const> graphs);

absl::Status CheckRoomOfRank(int ranks, int64_t weight_bytes,
                             int64_t state_bytes, int64_t room);

}  // namespace graft
