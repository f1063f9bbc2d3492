// Replaces the sites of one ONNX graph.
#pragma once

#include "graft/frontends/onnx/editing/node_writer.h"
#include "graft/frontends/onnx/editing/pruner.h"
#include "graft/runtime/onnx/placed_sites.h"
#include "graft/runtime/onnx/standard_attention.h"

namespace graft::onnx {

// The sites share what they have in common, such as their mask.
class GraphSplicer {
 public:
  GraphSplicer(const GraphMap& map, Names& names);

  // Writes the nodes of a site, or says why not. Sites come in the order of
  // their places.
  absl::Status Add(const PlacedSite& site);
  // Puts them into the graph of the map. The old nodes are left for `pruner`.
  void Apply(pb::GraphProto& graph, Pruner& pruner);

 private:
  absl::Status Write(const PlacedSite& site, const SizeSources& sources);

  const GraphMap& map_;
  GraphFacts facts_;
  FoldingBuilder builder_;
  NodeList out_;
  NodeWriter writer_;
  std::map<std::string, Value> parameters_;
  std::vector<int> places_;  // For each new node, the old one that it precedes.
  std::map<std::string, std::string>
      results_;  // Their old names, by their new.
};

}  // namespace graft::onnx
