// Finds elu(x) + 1, the feature map of linear attention.
#pragma once

#include <map>
#include <vector>

#include "graft/ir/graph.h"

namespace graft::recognition {

// The x of each node that is elu(x) + 1, element for element. `users` is
// FindUsers(region).
std::map<int, Value> FindFeatureMaps(
    const Region& region, const std::vector<std::vector<int>>& users);

}  // namespace graft::recognition
