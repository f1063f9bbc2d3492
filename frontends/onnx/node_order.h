// ONNX asks for nodes in the order of their use. ONNX Runtime takes any, and
// its own converters append theirs.
#pragma once

#include "onnx.pb.h"

namespace graft::onnx {

// Puts each node after those that it reads from, in every graph and function.
// Nodes in order stay as they are, and those of a cycle go last.
void SortNodes(pb::ModelProto& model);

}  // namespace graft::onnx
