// Makes a dequantize op of each quantised constant that a product or a lookup
// reads, with its rows along the axis that the reader wants.
#pragma once

#include <map>

#include "graft/frontends/quantised/arrangement.h"

namespace graft::quantised {

// What has been made, so that tied weights share it, and so that a model which
// is imported again needs no file.
struct PackedTensors {
  std::map<std::string, std::vector<Tensor>> made;
  bool sealed = false;  // What is not there can no longer be read.
};

struct PackingRules {
  SourceOf for_products;
  SourceOf for_lookups;
};

absl::StatusOr<Region> PackWeights(const Region& body,
                                   const PackingRules& rules,
                                   PackedTensors& tensors);

// For the constants that have Tensor::quantised. One that cannot be packed
// stays, and is expanded to floats when it is read.
absl::StatusOr<Region> PackQuantised(Region body, PackedTensors& tensors);

bool HasQuantised(const Region& region);

}  // namespace graft::quantised
