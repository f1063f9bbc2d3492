// Finds attention in a graph. It knows no hardware and changes nothing.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "graft/passes/site.h"

namespace graft {

struct Candidate {
  std::string node;
  std::optional<Site> site;
  Decision miss;  // Why there is no site.
};

// In graph order: each softmax between two contractions, each `attention` op,
// and each Branch that is already there. Sites do not overlap.
std::vector<Candidate> FindCandidates(const Region& region);

}  // namespace graft
