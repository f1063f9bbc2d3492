#pragma once

#include "graft/passes/recognition/recognise.h"

namespace graft {

// FindCandidates, under the names that their remarks have.
std::vector<Candidate> FindNamedCandidates(const Graph& graph);

}  // namespace graft
