// Models and tensor files whose elements stay on disk until they are looked at.
// What follows from those holds only if `files` are unchanged afterwards.
#pragma once

#include <filesystem>

#include "graft/ir/graph.h"
#include "graft/ir/support/file.h"

namespace graft {

absl::StatusOr<Graph> OpenModel(const std::filesystem::path& path,
                                InputFiles& files,
                                const StandIn& stand_in = nullptr,
                                const TensorMap& weights = {});

absl::StatusOr<TensorMap> OpenSafetensors(const std::filesystem::path& path,
                                          InputFiles& files);

// Reads the constants of an opened graph, or of one made from it, and checks
// the files. The graph is then independent of them.
absl::Status ReadWeights(const Graph& graph, const InputFiles& files);

}  // namespace graft
