// Models on disk.
#pragma once

#include <filesystem>
#include <functional>

#include "graft/ir/graph.h"

namespace graft {

// Makes a tensor in place of one that an ONNX model keeps in another file.
using StandIn = std::function<absl::StatusOr<Tensor>(DType, const Extents&)>;

// Reads a `.onnx` or a `.gir` file. The result is verified.
absl::StatusOr<Graph> LoadModel(const std::filesystem::path& path,
                                const StandIn& stand_in = nullptr);

// Writes the text form to `path`, which ends in `.gir`, and large constants to
// a safetensors file beside it. A failure leaves an earlier model there intact.
absl::Status SaveModel(const Graph& graph, const std::filesystem::path& path);

}  // namespace graft
