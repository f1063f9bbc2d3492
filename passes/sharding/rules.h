// What each op needs of its operands to compute only a part of its results.
#pragma once

#include <span>

#include "graft/ir/graph.h"
#include "graft/passes/sharding/cut.h"

namespace graft::sharding {

struct Share {
  // What the op computes of each result. That is all of an axis that it cannot
  // cut.
  std::vector<Cut> results;
  std::vector<Cut> operands;
  // For the operands' parts. Nothing if the first of those is the result.
  std::optional<Op> op;
  // Of a gather whose constant indices are cut: each rank's, into its own part.
  std::vector<Extents> indices;
};

// `wanted` has nothing for a result that no one reads.
Share ShareOfNode(const Region& region, const Node& node, int ranks,
                  std::span<const std::optional<Cut>> wanted);

Share WholeOfNode(const Node& node);

}  // namespace graft::sharding
