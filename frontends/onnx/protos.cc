#include "graft/frontends/onnx/protos.h"

#include <absl/container/flat_hash_set.h>

#include <algorithm>

#include "graft/frontends/onnx/tensor_reader.h"

namespace graft::onnx {
namespace {

using NameSet = absl::flat_hash_set<std::string_view>;

// Adds the names that a node's graphs read from around it, in their order.
void ListCaptured(const pb::NodeProto& node, const NameSet& defined,
                  std::vector<std::string_view>& captured) {
  const auto visit = [&](const pb::GraphProto& graph) {
    NameSet own = defined;
    const auto read = [&](std::string_view name) {
      if (!name.empty() && own.insert(name).second &&
          std::ranges::count(captured, name) == 0)
        captured.push_back(name);
    };
    for (const auto& input : graph.input()) own.insert(input.name());
    for (const auto& tensor : graph.initializer()) own.insert(tensor.name());
    for (const auto& sparse : graph.sparse_initializer())
      own.insert(sparse.values().name());
    for (const pb::NodeProto& inner : graph.node()) {
      for (const std::string& name : inner.input()) read(name);
      ListCaptured(inner, own, captured);
      own.insert(inner.output().begin(), inner.output().end());
    }
    for (const auto& output : graph.output()) read(output.name());
  };
  for (const pb::GraphProto* graph : GraphsOf(node)) visit(*graph);
}

pb::AttributeProto Typed(const std::string& name,
                         pb::AttributeProto::AttributeType type) {
  pb::AttributeProto attribute;
  attribute.set_name(name);
  attribute.set_type(type);
  return attribute;
}

}  // namespace

std::vector<const pb::GraphProto*> GraphsOf(const pb::NodeProto& node) {
  std::vector<const pb::GraphProto*> graphs;
  for (const pb::AttributeProto& attribute : node.attribute()) {
    if (attribute.has_g()) graphs.push_back(&attribute.g());
    for (const pb::GraphProto& graph : attribute.graphs())
      graphs.push_back(&graph);
  }
  return graphs;
}

std::vector<pb::GraphProto*> GraphsOf(pb::NodeProto& node) {
  std::vector<pb::GraphProto*> graphs;
  for (const pb::GraphProto* graph : GraphsOf(std::as_const(node)))
    graphs.push_back(const_cast<pb::GraphProto*>(graph));
  return graphs;
}

std::vector<std::string_view> NamesRead(const pb::NodeProto& node) {
  std::vector<std::string_view> captured;
  ListCaptured(node, {}, captured);
  captured.insert(captured.begin(), node.input().begin(), node.input().end());
  return captured;
}

pb::TensorProto ToProto(const Tensor& tensor) {
  pb::TensorProto proto;
  proto.set_data_type(ToElementType(tensor.dtype()));
  for (const int64_t extent : tensor.shape()) proto.add_dims(extent);
  proto.set_raw_data(std::string(tensor.bytes()));
  return proto;
}

pb::AttributeProto IntAttribute(const std::string& name, int64_t value) {
  pb::AttributeProto attribute = Typed(name, pb::AttributeProto::INT);
  attribute.set_i(value);
  return attribute;
}

pb::AttributeProto IntsAttribute(const std::string& name,
                                 const std::vector<int64_t>& values) {
  pb::AttributeProto attribute = Typed(name, pb::AttributeProto::INTS);
  for (const int64_t value : values) attribute.add_ints(value);
  return attribute;
}

pb::AttributeProto FloatAttribute(const std::string& name, double value) {
  pb::AttributeProto attribute = Typed(name, pb::AttributeProto::FLOAT);
  attribute.set_f(static_cast<float>(value));
  return attribute;
}

pb::AttributeProto StringAttribute(const std::string& name,
                                   const std::string& value) {
  pb::AttributeProto attribute = Typed(name, pb::AttributeProto::STRING);
  attribute.set_s(value);
  return attribute;
}

pb::AttributeProto TensorAttribute(const std::string& name,
                                   const Tensor& value) {
  pb::AttributeProto attribute = Typed(name, pb::AttributeProto::TENSOR);
  *attribute.mutable_t() = ToProto(value);
  return attribute;
}

}  // namespace graft::onnx
