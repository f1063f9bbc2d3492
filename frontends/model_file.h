// Models on disk.
#pragma once

#include <filesystem>

#include "graft/ir/graph.h"

namespace graft {

// Reads a `.onnx` or a `.gir` file. The result is verified, and has its own
// copy of the weights, so the files may change afterwards.
absl::StatusOr<Graph> LoadModel(const std::filesystem::path& path,
                                const StandIn& stand_in = nullptr);

// Writes the text form to `path`, which ends in `.gir`, and large constants to
// a safetensors file beside it. A failure leaves an earlier model there intact.
absl::Status SaveModel(const Graph& graph, const std::filesystem::path& path);

}  // namespace graft
