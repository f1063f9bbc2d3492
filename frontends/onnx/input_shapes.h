// The shapes that a model declares for its inputs, and importing it with
// others.
#pragma once

#include <functional>
#include <memory>

#include "graft/frontends/onnx/tensor_reader.h"
#include "graft/ir/origin.h"

namespace graft::onnx {

// An axis without a name gets one of its own.
InputShapes ShapesOfAllInputs(const pb::ModelProto& model);
// Without those of initializers.
InputShapes DeclaredShapes(const pb::ModelProto& model);

using ImportParsed = absl::StatusOr<Graph> (*)(const pb::ModelProto&,
                                               const InputShapes&,
                                               TensorReader&);

// Gives an origin to a graph that `import` has just made with `tensors`, unless
// its inputs have fixed shapes.
void AttachOrigin(std::shared_ptr<const pb::ModelProto> model,
                  const TensorReader& tensors, ImportParsed import,
                  Graph& graph);

}  // namespace graft::onnx
