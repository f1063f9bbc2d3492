// ONNX ops that combine each element of an axis with those before it.
#pragma once

#include "graft/frontends/onnx/node_context.h"

namespace graft::onnx {

Value RunningProduct(NodeContext& c, Value x, int64_t axis);

}  // namespace graft::onnx
