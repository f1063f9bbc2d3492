// Carries along what the IR cannot say, so that the rest of a model can be
// explained and optimised. A value that the IR has no type for is its bytes.
#pragma once

#include <functional>

#include "graft/frontends/onnx/control_ops.h"
#include "graft/frontends/onnx/value_types.h"

namespace graft::onnx {

Item Foreign(Value bytes, pb::TypeProto type);

// `role` is what the error calls one of them.
absl::Status CheckNoneIsForeign(const Items& items, std::string_view role);

class OpaqueWriter {
 public:
  // Looks up a name that a node, or a graph of its, reads.
  using Finder = std::function<absl::StatusOr<Item>(std::string_view name)>;

  explicit OpaqueWriter(const pb::ModelProto& model)
      : model_(model), declared_(model) {}

  // Whether a node whose lowering failed so becomes an opaque op. Once a size
  // or a type has been made up, that may be why any node fails.
  bool Takes(const absl::Status& failure, const Items& inputs) const;

  absl::StatusOr<Items> AddNode(NodeContext c, const pb::NodeProto& node,
                                const Finder& find, std::string reason);
  // For an input or an output that is no tensor of the IR's.
  Item AddInput(NodeContext c, const pb::ValueInfoProto& input);
  Value AddOutput(NodeContext c, const Item& item);
  Item AddSparse(NodeContext c, const pb::SparseTensorProto& initializer);

 private:
  pb::TypeProto TypeOf(NodeContext& c, const Item& item);
  // A graph of the one node, with what it reads as inputs and initializers.
  absl::StatusOr<pb::GraphProto> Isolate(NodeContext& c,
                                         const pb::NodeProto& node,
                                         const Finder& find, Items& operands);
  std::vector<pb::TypeProto> Infer(NodeContext& c, pb::GraphProto graph);

  const pb::ModelProto& model_;
  DeclaredTypes declared_;
  TypeTranslator translator_;
  bool has_made_up_ = false;
};

}  // namespace graft::onnx
