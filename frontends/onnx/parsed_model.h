// Imports a model that has been parsed, or was put together in memory.
#pragma once

#include <memory>

#include "graft/frontends/onnx/graph_map.h"
#include "graft/frontends/onnx/tensor_reader.h"

namespace graft::onnx {

// As ImportOnnx.
absl::StatusOr<Graph> ImportModel(std::shared_ptr<const pb::ModelProto> model,
                                  TensorReader& tensors);

// For a host that goes on to run the model itself. Its callers may override an
// initializer that is also an input, so nothing is concluded from its value.
// Graphs of control ops that cannot hold attention are left out.
absl::StatusOr<ModelMap> MapModel(const pb::ModelProto& model,
                                  TensorReader& tensors);

}  // namespace graft::onnx
