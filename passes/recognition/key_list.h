// Attention whose mask only marks the keys that some indices name.
#pragma once

#include "graft/passes/site.h"

namespace graft {

// For the attention op at `id`. Arm 1 takes the indices as a key list.
std::optional<Site> FindKeyListSite(const Region& body,
                                    const std::vector<std::vector<int>>& users,
                                    int id);

}  // namespace graft
