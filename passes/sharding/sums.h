#pragma once

#include <set>

#include "graft/passes/sharding/planner.h"

namespace graft::sharding {

// The nodes that an all-reduce follows. It waits for linear ops if it then has
// less to send, as after the weighted sum of experts.
std::set<int> PlaceSums(const Region& body, const ShardPlan& plan);

}  // namespace graft::sharding
