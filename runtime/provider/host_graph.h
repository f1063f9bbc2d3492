// A graph of ONNX Runtime's, as an ONNX model.
#pragma once

#include "graft/frontends/onnx/parsed_model.h"
#include "graft/frontends/onnx/protos.h"
#include "graft/runtime/provider/ort.h"

namespace graft::onnx {

struct HostGraph {
  explicit HostGraph(const Ort::ConstGraph& graph);

  // Its nodes are these, in their order. What a graph reads from around it is
  // an input, or else an initializer.
  std::shared_ptr<pb::ModelProto> model = std::make_shared<pb::ModelProto>();
  std::vector<Ort::ConstNode> nodes;
  // The initializers' values. They are deferred, and can be fetched only while
  // ONNX Runtime waits for an answer about the graph.
  TensorReader::Known weights;
};

}  // namespace graft::onnx
