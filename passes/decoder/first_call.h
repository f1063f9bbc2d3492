// Whether a model's graph for later calls can stand in for that of its first.
#pragma once

#include "graft/ir/graph.h"

namespace graft {

// Both are from TokenStep and have the same results, but `first` has no cache
// to read. Proves that `later`, on an empty cache, gives a token what `first`
// does. An error names a node at which they may differ.
absl::Status ProveSameFirstToken(const Graph& first, const Graph& later);

}  // namespace graft
