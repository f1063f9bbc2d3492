// The arithmetic that the normalising ops share.
#pragma once

#include "graft/frontends/onnx/node_context.h"

namespace graft::onnx {

// `x` over its root mean square on the last axis, times `gain`.
Value RmsNorm(NodeContext& c, Value x, Value gain, double epsilon);

}  // namespace graft::onnx
