// Linear attention, in any order of its sums.
#pragma once

#include <map>
#include <vector>

#include "graft/passes/recognition/probe.h"

namespace graft::recognition {

// What the feature maps of a graph lead to.
struct Features {
  std::map<int, Value> maps;  // As FindFeatureMaps gives them.
  // For each node, the most feature maps that it multiplies together, up to 2.
  std::vector<int> degree;
};

// Which of its two sums a numerator or a denominator takes last.
enum class OuterSum : uint8_t { kKeys, kFeatures };

// Matches the probe's root and builds arm 1.
Miss MatchLinear(Probe& probe, const Features& features, OuterSum numerator,
                 OuterSum denominator);

}  // namespace graft::recognition
