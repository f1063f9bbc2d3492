// The names that a node can read while it is imported.
#pragma once

#include <absl/container/flat_hash_map.h>

#include "graft/frontends/onnx/control_ops.h"
#include "graft/frontends/onnx/graph_map.h"
#include "graft/frontends/onnx/op_index.h"
#include "graft/ir/support/text.h"

namespace graft::onnx {

// The main graph, the body of a function, or a graph of a control op.
struct Scope {
  FoldingBuilder& builder;
  SizeSolver& solver;
  const Scope* outer = nullptr;    // A control op's graph sees its names.
  RegionWriter* region = nullptr;  // If that one has another builder.
  int64_t opset = 0;
  Attributes attributes;  // Those of the function.
  std::string prefix;
  const pb::NodeProto* call = nullptr;  // The outermost one around it.
  absl::flat_hash_map<std::string_view, Item> items;

  bool is_main() const { return outer == nullptr && prefix.empty(); }

  absl::StatusOr<Item> Find(std::string_view name) const {
    if (const auto found = items.find(name); found != items.end())
      return found->second;
    if (outer == nullptr) {
      return InvalidArgument("{} is read before anything defines it",
                             Quote(name));
    }
    GRAFT_ASSIGN_OR_RETURN(Item item, outer->Find(name));
    return region == nullptr ? item : Capture(*region, std::move(item));
  }

  absl::Status Define(std::string_view name, const Item& item) {
    return items.emplace(name, item).second
               ? absl::OkStatus()
               : InvalidArgument("{} is defined twice", Quote(name));
  }

  // The node's attributes, with references to the function's looked up.
  absl::StatusOr<Attributes> AttributesOf(const pb::NodeProto& node) const {
    Attributes bound;
    for (const pb::AttributeProto& attribute : node.attribute()) {
      if (attribute.ref_attr_name().empty()) {
        bound.emplace(attribute.name(), &attribute);
      } else if (const auto found = attributes.find(attribute.ref_attr_name());
                 found != attributes.end()) {
        if (found->second->has_g())
          return Unimplemented("a function cannot take a graph");
        bound.emplace(attribute.name(), found->second);
      }
    }
    return bound;
  }
};

// Keeps the map of each graph as it was last imported.
class MapKeeper {
 public:
  explicit MapKeeper(Functions functions) : functions_(std::move(functions)) {}
  // Once the graph's nodes are in the scope. `starts` is as for CompleteMap.
  void Note(const pb::GraphProto& graph, const Scope& scope,
            std::span<const int> starts, const Items& results);
  // Drops those of the graphs within a node that could not be imported.
  void Forget(const pb::NodeProto& node);

  ModelMap maps;

 private:
  Functions functions_;
};

}  // namespace graft::onnx
