// What became of the nodes and values of one ONNX graph in the IR.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "graft/ir/known_values.h"

namespace graft::onnx {

namespace pb {
class GraphProto;
class NodeProto;
}  // namespace pb

// A tensor that the graph defines or reads.
struct NamedValue {
  Type type;
  std::optional<KnownTensor> known;
  int producer = -1;  // Among the ONNX nodes; -1 if none of them.
  // Invalid if the IR does without it, or has it from an earlier node.
  Value value;
};

struct GraphMap {
  const pb::GraphProto* proto = nullptr;
  // The outermost call around it, if it is within a function.
  const pb::NodeProto* call = nullptr;
  Graph graph;
  // For each IR node, the ONNX node that made it, or -1.
  std::vector<int> makers;
  // For each ONNX node, whether it became neither an opaque nor a control op.
  std::vector<bool> plain;
  // And whether it calls a function.
  std::vector<bool> calls;
  std::map<std::string, NamedValue, std::less<>> values;
};

// The graphs of a model, each after those within it.
using ModelMap = std::vector<GraphMap>;

// Fills in `graph`, `makers` and `plain`, and renumbers the values. ONNX node i
// made the nodes of `written` from starts[i] up to starts[i + 1].
void CompleteMap(const Region& written, std::span<const int> starts,
                 GraphMap& map);

}  // namespace graft::onnx
