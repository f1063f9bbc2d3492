// Gives attention ops a second form that reads less of the cache.
#pragma once

#include "graft/passes/fuse_attention.h"

namespace graft {

// `fusion` is kLatent or kKeyLists, and `graph` is one that ResolveBranches
// made for the phase and the device. Each site that a kernel admits in that
// form gets a Branch, and every site a remark.
absl::StatusOr<std::vector<Remark>> ShortenCacheReads(
    Graph& graph, Fusion fusion, const Phase& phase, const DeviceInfo& device,
    const FuseOptions& options);

// With the arm that each Branch has for the phase in its place.
absl::Status TakeChosenArms(Graph& graph, const std::string& phase);

}  // namespace graft
