// Takes arm 1 of a site out of its graph, for an embedder that has only some of
// the graph's values.
#pragma once

#include <set>

#include "graft/passes/site.h"

namespace graft {

struct CutSite {
  // Its inputs and outputs are numbered as the next two.
  Graph arm;
  std::vector<Value> operands;
  std::vector<Value> results;
};

// The arm also computes the constants that it reads, what lies between the site
// and the nearest `held` values, and the reshapes and transposes that alone
// read its result. It takes no operand that only arm 0 needs. `users` is
// FindUsers of the body.
absl::StatusOr<CutSite> Cut(const Graph& graph,
                            const std::vector<std::vector<int>>& users,
                            const Site& site, const std::set<Value>& held);

}  // namespace graft
