#include "graft/frontends/onnx/editing/pruner.h"

#include <algorithm>

#include "graft/ir/support/text.h"

namespace graft::onnx {
namespace {

using NameSet = absl::flat_hash_set<std::string>;

std::string CallKey(const std::string& domain, const std::string& name,
                    const std::string& overload) {
  return Quote(domain) + Quote(name) + Quote(overload);
}

NameSet CalledIn(pb::ModelProto& model) {
  NameSet called;
  ForEachBody(model, [&](const auto& body) {
    for (const pb::NodeProto& node : body.node())
      called.insert(CallKey(node.domain(), node.op_type(), node.overload()));
  });
  return called;
}

}  // namespace

void Pruner::NoteUses(pb::ModelProto& model) {
  called_.merge(CalledIn(model));
  ForEachBody(*model.mutable_graph(), [&](const pb::GraphProto& graph) {
    for (const pb::NodeProto& node : graph.node())
      used_.insert(node.input().begin(), node.input().end());
    for (const auto& output : graph.output()) used_.insert(output.name());
  });
  used_.erase("");
}

void Pruner::Prune(pb::GraphProto& graph) const {
  NameSet needed;
  for (const auto& input : graph.input()) needed.insert(input.name());
  for (const auto& output : graph.output()) needed.insert(output.name());
  const auto is_needed = [&](const std::string& name) {
    return !name.empty() && needed.contains(name);
  };
  const auto was_used = [&](const std::string& name) {
    return used_.contains(name);
  };
  absl::flat_hash_set<const pb::NodeProto*> dead;
  NameSet gone;
  for (int i = graph.node_size(); i-- > 0;) {
    pb::NodeProto& node = *graph.mutable_node(i);
    if (std::ranges::none_of(node.output(), is_needed) &&
        std::ranges::any_of(node.output(), was_used)) {
      dead.insert(&node);
      gone.insert(node.output().begin(), node.output().end());
      continue;
    }
    for (pb::GraphProto* inner : GraphsOf(node)) Prune(*inner);
    for (const std::string_view name : NamesRead(node)) needed.emplace(name);
  }
  EraseIf(*graph.mutable_node(),
          [&](const pb::NodeProto& node) { return dead.contains(&node); });
  EraseIf(*graph.mutable_initializer(), [&](const pb::TensorProto& data) {
    return !is_needed(data.name()) && was_used(data.name()) &&
           (gone.insert(data.name()), true);
  });
  EraseIf(*graph.mutable_value_info(), [&](const pb::ValueInfoProto& info) {
    return gone.contains(info.name());
  });
  EraseIf(*graph.mutable_quantization_annotation(),
          [&](const pb::TensorAnnotation& note) {
            return gone.contains(note.tensor_name());
          });
}

void Pruner::Prune(pb::ModelProto& model) const {
  Prune(*model.mutable_graph());
  for (int count = 0; count != model.functions_size();) {
    count = model.functions_size();
    const NameSet called = CalledIn(model);
    EraseIf(*model.mutable_functions(), [&](const pb::FunctionProto& function) {
      const std::string key =
          CallKey(function.domain(), function.name(), function.overload());
      return called_.contains(key) && !called.contains(key);
    });
  }
}

}  // namespace graft::onnx
