// Chooses where a graph is split.
//
// A product with weights may be cut along its sum. Each rank then needs only a
// part of the other operand, and that need passes back through the ops, by
// their rules, until it ends in weights or in state. What a rule cannot cut
// stays whole, so any choice is right, and the best is the one that leaves a
// rank the fewest weights.
#pragma once

#include <set>

#include "graft/passes/shard.h"
#include "graft/passes/sharding/weights.h"

namespace graft {

// By the name of the input.
struct StateCuts {
  std::map<std::string, sharding::Cut> of;
};

namespace sharding {

// Equal shares of whole units. If the ranks do not divide those, shares
// overlap, and each position is owned by one of the ranks that have it.
struct Division {
  AxisCut held;
  std::vector<IndexSet> owned;

  static Division Of(int64_t extent, int64_t units, int ranks);
  bool overlaps() const { return held.ranks != owned; }
};

struct Choice {
  Split::Kind kind = Split::Kind::kProjections;
  Division division;
  int axis = 0;  // Of the result, or else of the operand that is summed.
  size_t operand = 0;

  bool sums() const { return kind < Split::Kind::kOutputs; }
};

struct ShardPlan {
  std::vector<std::optional<Share>> shares;  // Nothing for a dead node.
  std::map<int, Choice> choices;
  std::set<int> sums;  // The nodes that an all-reduce follows.
  StateCuts state;
  int copies = 1;
};

ShardPlan PlanShards(const Graph& graph, const Weights& weights,
                     const ShardOptions& options);

}  // namespace sharding
}  // namespace graft
