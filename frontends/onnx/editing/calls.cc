#include "graft/frontends/onnx/editing/calls.h"

#include <algorithm>

#include "graft/frontends/onnx/editing/node_list.h"
#include "graft/frontends/onnx/op_index.h"
#include "graft/frontends/onnx/schemas.h"

namespace graft::onnx {

// ONNX inlines by the function's name, so the calls get a copy to themselves.
absl::Status InlineCalls(pb::ModelProto& model,
                         const std::set<const pb::NodeProto*>& calls) {
  GRAFT_ASSIGN_OR_RETURN(const Functions functions, Functions::Of(model));
  Names names(model);
  std::map<const pb::FunctionProto*, size_t> places;
  std::vector<pb::FunctionProto> copies;
  ForEachBody(*model.mutable_graph(), [&](pb::GraphProto& graph) {
    for (pb::NodeProto& node : *graph.mutable_node()) {
      if (!calls.contains(&node)) continue;
      const pb::FunctionProto* function = functions.Find(node);
      const auto [entry, added] = places.try_emplace(function, copies.size());
      if (added)
        copies.emplace_back(*function).set_name(names.Fresh(function->name()));
      node.set_op_type(copies[entry->second].name());
    }
  });
  for (const pb::FunctionProto& copy : copies) *model.add_functions() = copy;
  for (const pb::FunctionProto& copy : copies)
    GRAFT_RETURN_IF_ERROR(InlineFunction(model, copy.domain(), copy.name()));
  return absl::OkStatus();
}

absl::Status InlineFunctions(
    pb::ModelProto& model, absl::FunctionRef<bool(pb::FunctionProto&)> chosen) {
  auto& functions = *model.mutable_functions();
  for (int rounds = functions.size(); rounds > 0; --rounds) {
    const auto found = std::find_if(functions.begin(), functions.end(), chosen);
    if (found == functions.end()) break;
    GRAFT_RETURN_IF_ERROR(InlineFunction(model, std::string(found->domain()),
                                         std::string(found->name())));
  }
  return absl::OkStatus();
}

}  // namespace graft::onnx
