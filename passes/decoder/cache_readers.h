// Follows a decoder's growing caches to the attention ops that read them.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "graft/passes/decoder/state_kinds.h"

namespace graft {

bool FollowsPast(const Dim& extent);
// The one axis that follows the length, or else -1.
int64_t KeyAxis(const Type& type);

// Caches, all that is computed from them row by row, and the attention ops that
// read those, as far as they are connected.
struct CacheReaders {
  std::vector<std::string> caches;
  std::vector<int> nodes;
  std::optional<int> stranger;  // The first that may read any row.
};

// `graph` has the sizes of a BoundDecoder, and `forms` are its state.
std::vector<CacheReaders> FindCacheReaders(const Graph& graph,
                                           const StateForms& forms);

// Puts `rows` in place of `past` in a node.
void SetRows(Node& node, const Dim& rows);

}  // namespace graft
