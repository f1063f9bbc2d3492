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
  Decision miss;                                 // Why there is no site,
  AttentionKind kind = AttentionKind::kSoftmax;  // and what it would have been.
};

// In graph order: each normalised exponential or sigmoid between two
// contractions, each normalised product of feature maps, each update of a
// recurrent state that a query reads, each attention op, and
// each Branch that is already there. Candidates that one Branch serves have the
// same site, which lists their names. Other sites do not overlap.
std::vector<Candidate> FindCandidates(const Graph& graph);

}  // namespace graft
