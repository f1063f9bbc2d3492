// The attention of an ONNX graph, in terms of that graph's nodes and values.
#pragma once

#include "graft/frontends/onnx/editing/size_sources.h"
#include "graft/frontends/onnx/graph_map.h"
#include "graft/passes/decision.h"

namespace graft::onnx {

struct PlacedSite {
  // As remarks name them: several if softmaxes meet in one product.
  std::vector<std::string> names;
  std::string description;
  // The node, if the site is one attention op of any domain.
  const pb::NodeProto* op = nullptr;
  // Calls of functions that hold a part of it.
  std::vector<const pb::NodeProto*> calls;
  // The fields below hold only if this admits the site.
  Decision decision;

  // Arm 1. Its inputs and outputs are those values, in their order, but may
  // have other shapes.
  Graph arm;
  std::vector<std::string> operands;
  std::vector<std::string> results;
  // The node that makes the first result. All operands are there before it.
  int place = 0;
  // In their order: the nodes that make the results, and those after the
  // operands that serve only them.
  std::vector<int> nodes;
};

// In the graph's order, with the near misses.
std::vector<PlacedSite> PlaceSites(const GraphMap& map);

// The sizes that are there before a site: first those of its operands.
SizeSources SizesBefore(const GraphMap& map, const PlacedSite& site);

}  // namespace graft::onnx
