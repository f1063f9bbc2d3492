// What each folder under fusions/ defines for the pass.
#pragma once

#include <vector>

#include "graft/ir/graph.h"

// The nodes of the fused op that ends at `last`, in order; none if there is no
// such op. `users` is FindUsers(body). Values that others read are its results.
#define GRAFT_FUSION(enumerator, folder)                             \
  namespace graft::fusions::folder {                                 \
  std::vector<int> Match(const Region& body,                         \
                         const std::vector<std::vector<int>>& users, \
                         int last);                                  \
  }
#include "graft/ir/fusions.def"
#undef GRAFT_FUSION
