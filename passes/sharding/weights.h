#pragma once

#include "graft/passes/sharding/rules.h"

namespace graft::sharding {

// Weights are constants, and what a few ops make of them, such as experts that
// indices choose. They are cut for each reader, which may want different parts.
class Weights {
 public:
  Weights(const Region& body, int ranks);

  bool Has(Value value) const { return ops_[value.node] > 0; }
  // The bytes that a rank need not hold. Nothing if it would hold them all the
  // same.
  std::optional<double> Saved(Value value, const Cut& cut) const;
  // Of one matrix, as it is stored.
  double MatrixBytes(Value value) const;
  bool AreChosen(Value value) const;

 private:
  const Region& body_;
  int ranks_;
  std::vector<int> ops_;  // That make each; 0 for other nodes.
};

}  // namespace graft::sharding
