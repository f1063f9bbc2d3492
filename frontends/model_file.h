// Models on disk.
#pragma once

#include <filesystem>

#include "graft/ir/graph.h"

namespace graft {

// Reads a `.onnx` or a `.gir` file. The result is verified, and has its own
// copy of the weights, so the files may change afterwards. A folder or a
// `.gguf` file is loaded as by LoadCheckpoint.
absl::StatusOr<Graph> LoadModel(const std::filesystem::path& path,
                                const StandIn& stand_in = nullptr);

// Likewise for the bytes of such a file. It opens none. `weights` stand in for
// the initializers of their names, or for the weights file of a `.gir`, and are
// not copied.
absl::StatusOr<Graph> LoadModelFromMemory(const std::filesystem::path& name,
                                          std::string_view bytes,
                                          const TensorMap& weights = {});

// Writes the text form to `path`, which ends in `.gir`, and large constants to
// a safetensors file beside it. A failure leaves an earlier model there intact.
absl::Status SaveModel(const Graph& graph, const std::filesystem::path& path);

}  // namespace graft
