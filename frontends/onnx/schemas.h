// What ONNX's own library knows of its ops.
#pragma once

#include <absl/status/status.h>

#include <string>
#include <unordered_map>

#include "onnx.pb.h"

namespace graft::onnx {

// Whether an op of the default domain is the same in two opsets.
bool IsSameVersion(const std::string& op, int64_t opset, int64_t other);

// Replaces all calls of a local function by its nodes, and removes it.
absl::Status InlineFunction(pb::ModelProto& model, const std::string& domain,
                            const std::string& name);

// Adds to the graph's `value_info` what follows from its inputs, if its nodes
// are valid. `opsets` has the version of each domain.
void InferValueInfo(pb::GraphProto& graph,
                    const std::unordered_map<std::string, int>& opsets);

}  // namespace graft::onnx
