#include "graft/frontends/onnx/schemas.h"

#include <set>
#include <stdexcept>

#include "onnx/defs/schema.h"
#include "onnx/inliner/inliner.h"
#include "onnx/shape_inference/implementation.h"

namespace graft::onnx {
namespace {

// Inference trusts a node to have the inputs and attributes of its schema.
void VerifyNodes(const pb::GraphProto& graph,
                 const std::unordered_map<std::string, int>& opsets) {
  for (const pb::NodeProto& node : graph.node()) {
    if (const pb::OpSchema* schema = pb::OpSchemaRegistry::Schema(
            node.op_type(), opsets.at(node.domain()), node.domain()))
      schema->Verify(node);
    for (const pb::AttributeProto& attribute : node.attribute())
      VerifyNodes(attribute.g(), opsets);
  }
}

}  // namespace

bool IsSameVersion(const std::string& op, int64_t opset, int64_t other) {
  const auto schema = [&](int64_t version) {
    return pb::OpSchemaRegistry::Schema(op, static_cast<int>(version));
  };
  return schema(opset) != nullptr && schema(opset) == schema(other);
}

absl::Status InlineFunction(pb::ModelProto& model, const std::string& domain,
                            const std::string& name) {
  std::set<std::string> imported;
  for (const auto& entry : model.opset_import())
    imported.insert(entry.domain());
  for (const pb::FunctionProto& function : model.functions()) {
    if (function.domain() != domain || function.name() != name) continue;
    for (const auto& entry : function.opset_import()) {
      if (imported.insert(entry.domain()).second)
        *model.add_opset_import() = entry;
    }
  }
  try {
    pb::inliner::InlineSelectedLocalFunctions(
        model, *pb::inliner::FunctionIdSet::Create({{domain, name}}));
  } catch (const std::runtime_error& error) {
    return absl::UnimplementedError(error.what());
  }
  return absl::OkStatus();
}

void InferValueInfo(pb::GraphProto& graph,
                    const std::unordered_map<std::string, int>& opsets) {
  try {
    VerifyNodes(graph, opsets);
    pb::shape_inference::InferShapes(&graph, opsets);
  } catch (const std::runtime_error&) {
    graph.clear_value_info();
  } catch (const std::logic_error&) {
    graph.clear_value_info();
  }
}

}  // namespace graft::onnx
