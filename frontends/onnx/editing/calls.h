// Replaces calls of local functions by their nodes.
#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/status.h>

#include <set>

#include "graft/frontends/onnx/protos.h"

namespace graft::onnx {

// These nodes of the model, and no other call of their functions.
absl::Status InlineCalls(pb::ModelProto& model,
                         const std::set<const pb::NodeProto*>& calls);

// All calls of the functions that are `chosen`, until none is left.
absl::Status InlineFunctions(
    pb::ModelProto& model, absl::FunctionRef<bool(pb::FunctionProto&)> chosen);

}  // namespace graft::onnx
