// What each node of a model stands for.
#pragma once

#include <map>
#include <string>
#include <tuple>

#include "graft/frontends/onnx/node_context.h"
#include "onnx.pb.h"

namespace graft::onnx {

using Nodes = google::protobuf::RepeatedPtrField<pb::NodeProto>;
using Opsets = google::protobuf::RepeatedPtrField<pb::OperatorSetIdProto>;

// The op type, after "DOMAIN." outside the default domain.
std::string QualifiedType(const pb::NodeProto& node);

// The version of the default domain, or `otherwise` if it is not listed.
int64_t DefaultOpset(const Opsets& opsets, int64_t otherwise);

// Before the least opset, only the ops that were the same then can be lowered.
absl::Status CheckNotTooOld(const pb::NodeProto& node, int64_t opset);

// Null if there is none. The ops that hold graphs have a ControlLowering.
const Lowering* FindLowering(const pb::NodeProto& node);

// A model's local functions.
class Functions {
 public:
  // Checks that the model stays within the limits once its calls are inlined.
  static absl::StatusOr<Functions> Of(const pb::ModelProto& model);

  // Null unless the node calls one.
  const pb::FunctionProto* Find(const pb::NodeProto& node) const;

 private:
  // Domain, name and overload.
  using Key = std::tuple<std::string_view, std::string_view, std::string_view>;

  std::map<Key, const pb::FunctionProto*> functions_;
};

}  // namespace graft::onnx
