#pragma once

#include <filesystem>

#include "graft/ir/graph.h"

namespace graft {

// Imports an ONNX model of opset 13 or later. Shape arithmetic folds into
// symbolic sizes, and input sizes that the graph needs to be equal become one.
// The result is verified.
absl::StatusOr<Graph> ImportOnnx(const std::filesystem::path& path,
                                 const StandIn& stand_in = nullptr);

}  // namespace graft
