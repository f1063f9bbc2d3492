#pragma once

#include <filesystem>

#include "graft/ir/graph.h"
#include "graft/ir/support/file.h"

namespace graft {

// Imports an ONNX model of opset 11 or later. Shape arithmetic folds into
// symbolic sizes, and input sizes that the graph needs to be equal become one.
// The result is verified. Its weights are deferred, and lie in `files`,
// but for the initializers that `weights` stand in for.
absl::StatusOr<Graph> ImportOnnx(const std::filesystem::path& path,
                                 InputFiles& files,
                                 const StandIn& stand_in = nullptr,
                                 const TensorMap& weights = {});

}  // namespace graft
