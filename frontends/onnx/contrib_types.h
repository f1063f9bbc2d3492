// The types of ONNX Runtime's quantised ops, which ONNX's library does not
// know.
#pragma once

#include "graft/frontends/onnx/node_context.h"

namespace graft::onnx {

// Of the first output of a `com.microsoft` op, if there is a rule for it.
std::optional<Type> ContribType(std::string_view op, const NodeContext& c,
                                OperandTypes inputs);

}  // namespace graft::onnx
