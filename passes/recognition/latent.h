// Attention whose keys and values both come from one latent row a token.
#pragma once

#include "graft/passes/site.h"

namespace graft {

// For the attention op at `id`. Arm 1 reads the latent rows where they lie: any
// products between them and the op move to the query and the output.
std::optional<Site> FindLatentSite(const Region& body,
                                   const std::vector<std::vector<int>>& users,
                                   int id);

}  // namespace graft
