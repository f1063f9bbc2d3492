// Models and tensor files whose elements stay on disk until they are looked at.
// What follows from those holds only if `files` are unchanged afterwards.
#pragma once

#include <filesystem>

#include "graft/ir/graph.h"
#include "graft/ir/support/file.h"

namespace graft {

// A file, or the folder of a checkpoint whose graph is kept.
absl::StatusOr<Graph> OpenModel(const std::filesystem::path& path,
                                InputFiles& files,
                                const StandIn& stand_in = nullptr,
                                const TensorMap& weights = {});

absl::StatusOr<TensorMap> OpenSafetensors(const std::filesystem::path& path,
                                          InputFiles& files);

// As LoadCheckpoint.
absl::StatusOr<Graph> OpenCheckpoint(const std::filesystem::path& folder,
                                     const std::filesystem::path& graph,
                                     InputFiles& files);

struct SavedText {
  std::string text;
  std::string weights_file;  // Empty if there is none.
};

// Writes the weights file of a `.gir` at `path`, and gives the text for it.
absl::StatusOr<SavedText> SaveConstants(const Graph& graph,
                                        const std::filesystem::path& path);

// Reads the constants of an opened graph, or of one made from it, and checks
// the files. The graph is then independent of them.
absl::Status ReadWeights(const Graph& graph, const InputFiles& files);

}  // namespace graft
