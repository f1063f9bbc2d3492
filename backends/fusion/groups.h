// Decides which ops of a resolved graph share a launch.
#pragma once

#include <vector>

#include "graft/backends/fusion.h"
#include "graft/backends/fusion/fused.h"

namespace graft {

struct Group {
  Fused fused;
  // It runs in place of this node, by when its operands are there.
  int position = 0;
  std::vector<int> members;     // The nodes that need no launch of their own.
  std::vector<Value> operands;  // For the region's parameters.
  std::vector<Value> results;   // What the region's results stand for.
};

// In the order of their positions. Layout ops, scalar constants, sizes and
// iotas are copied into each region that needs them, and are members of none.
std::vector<Group> FindGroups(const Region& body, const Fusions& fusions);

// The constant that a product reads as its weights, if it is a matrix that a
// projection can stream; else -1.
int WeightsOf(const Region& body, const Node& product);

}  // namespace graft
