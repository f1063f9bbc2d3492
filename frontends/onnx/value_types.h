// Types of values as ONNX states them, to and from the IR's.
#pragma once

#include <absl/container/flat_hash_map.h>
#include <absl/types/span.h>

#include "graft/frontends/onnx/node_context.h"
#include "onnx.pb.h"

namespace graft::onnx {

// Such as "a tensor of INT4" or "a sequence".
std::string DescribeType(const pb::TypeProto& type);

// A negative extent is unknown.
pb::TypeProto TensorType(int32_t element, absl::Span<const int64_t> extents);

// Takes from `other` what `type` leaves open.
void CompleteType(pb::TypeProto& type, const pb::TypeProto& other);

// Gives sizes names that pass through ONNX's shape inference.
class TypeTranslator {
 public:
  pb::TypeProto ToProto(const Type& type);
  // Of a tensor with a rank. An extent that has no known name is a new symbol.
  Shape ShapeOf(NodeContext& c, const pb::TypeProto& type) const;
  // Empty if the IR has no such type.
  std::optional<Type> FromProto(NodeContext& c,
                                const pb::TypeProto& type) const;

 private:
  std::map<std::string, Dim> sizes_;
};

// What a model says of the outputs of its nodes.
class DeclaredTypes {
 public:
  explicit DeclaredTypes(const pb::ModelProto& model);

  // An empty type if it says nothing.
  const pb::TypeProto& Of(const pb::NodeProto& node, int output) const;

 private:
  template <class Body>
  void Note(const Body& body);

  // By the address of the output's name.
  absl::flat_hash_map<const std::string*, pb::TypeProto> types_;
};

}  // namespace graft::onnx
