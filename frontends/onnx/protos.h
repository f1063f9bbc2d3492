// Small helpers for ONNX's messages.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "graft/ir/tensor.h"
#include "onnx.pb.h"

namespace graft::onnx {

// Those of its attributes.
std::vector<const pb::GraphProto*> GraphsOf(const pb::NodeProto& node);
std::vector<pb::GraphProto*> GraphsOf(pb::NodeProto& node);

// Its inputs, then the names that its graphs read from around it.
std::vector<std::string_view> NamesRead(const pb::NodeProto& node);

// Calls `visit` on a graph or a function, then on all graphs within it.
template <class Body, class Visit>
void ForEachBody(Body& body, const Visit& visit) {
  visit(body);
  for (pb::NodeProto& node : *body.mutable_node()) {
    for (pb::GraphProto* graph : GraphsOf(node)) ForEachBody(*graph, visit);
  }
}

// Likewise for the main graph and each function.
template <class Visit>
void ForEachBody(pb::ModelProto& model, const Visit& visit) {
  ForEachBody(*model.mutable_graph(), visit);
  for (pb::FunctionProto& function : *model.mutable_functions())
    ForEachBody(function, visit);
}

// The entries that stay keep their order and their addresses.
template <class Message, class Predicate>
void EraseIf(google::protobuf::RepeatedPtrField<Message>& entries,
             const Predicate& goes) {
  int kept = 0;
  for (int i = 0; i < entries.size(); ++i) {
    if (!goes(entries.Get(i))) entries.SwapElements(kept++, i);
  }
  entries.DeleteSubrange(kept, entries.size() - kept);
}

pb::TensorProto ToProto(const Tensor& tensor);

pb::AttributeProto IntAttribute(const std::string& name, int64_t value);
pb::AttributeProto IntsAttribute(const std::string& name,
                                 const std::vector<int64_t>& values);
pb::AttributeProto FloatAttribute(const std::string& name, double value);
pb::AttributeProto StringAttribute(const std::string& name,
                                   const std::string& value);
pb::AttributeProto TensorAttribute(const std::string& name,
                                   const Tensor& value);

}  // namespace graft::onnx
