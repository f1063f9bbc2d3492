// Writes values of the IR as ONNX nodes.
#pragma once

#include <map>

#include "graft/frontends/onnx/editing/node_list.h"
#include "graft/frontends/onnx/editing/size_sources.h"
#include "graft/ir/graph.h"

namespace graft::onnx {

// Stands in the IR for a node of the default domain with one output.
Opaque AsOpaque(const std::string& op,
                const std::vector<pb::AttributeProto>& attributes, Type type);

// A parameter is the ONNX value of its name. Each value is written once, when
// it is first asked for. The first error sticks.
class NodeWriter {
 public:
  NodeWriter(const Region& region, NodeList& out)
      : region_(region), out_(out) {}

  // These return the name of the ONNX value.
  std::string Write(Value value);
  // A vector of i64.
  std::string WriteSizes(const Shape& sizes);

  const absl::Status& status() const { return status_; }

  SizeSources sources;

 private:
  using Inputs = std::vector<std::string>;

  std::string Translate(const Node& node, const Inputs& inputs);
  std::string Pointwise(const Node& node, const Inputs& inputs);
  std::string Reshaped(const std::string& x, const Shape& from,
                       const Shape& to);
  std::string Sliced(const std::string& x, const Slice& op);
  std::string Gathered(const Node& node, const Inputs& inputs);
  // A size as a vector of one element, and as a scalar.
  std::string WriteSize(const Dim& size);
  std::string WriteScalar(const Dim& size);
  std::string Polynomial(const Dim& expressed);
  std::string Atom(const Dim::Atom& atom);
  // As NodeList::Add, but equal nodes are one.
  std::string Add(const std::string& op, const Inputs& inputs,
                  const std::vector<pb::AttributeProto>& attributes = {});
  std::string Ints(const std::vector<int64_t>& values);
  std::string CastTo(const std::string& x, DType dtype);
  std::string Refuse(const Node& node);

  const Region& region_;
  NodeList& out_;
  std::map<Value, std::string> written_;
  std::map<std::string, std::string> existing_;
  std::map<std::string, std::string> sizes_;  // By their text.
  absl::Status status_;
};

}  // namespace graft::onnx
