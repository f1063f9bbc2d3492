// Brings a model up to the written opset, in place. ONNX's own converter builds
// the model anew, and does not look into its functions.
#pragma once

#include "graft/frontends/onnx/graph_map.h"
#include "graft/frontends/onnx/protos.h"

namespace graft::onnx {

// Changes only the nodes whose ops have changed since. `maps` are those of the
// model as it is, and do not hold afterwards. After an error the model is
// spoiled.
absl::Status LiftOpset(pb::ModelProto& model, const ModelMap& maps);

}  // namespace graft::onnx
