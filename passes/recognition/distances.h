// How near each node is to a product, which tells a near miss of attention from
// a classifier or a layer of weights.
#pragma once

#include <vector>

#include "graft/ir/graph.h"

namespace graft::recognition {

// All are by node.
struct Distances {
  explicit Distances(const Region& region);

  std::vector<int> since_product;  // Of two computed tensors.
  std::vector<int> until_product;  // Of any two.
  std::vector<bool> constant;      // It depends on no input.
};

}  // namespace graft::recognition
