#include "graft/frontends/onnx/graph_map.h"

namespace graft::onnx {

void CompleteMap(const Region& written, std::span<const int> starts,
                 GraphMap& map) {
  std::vector<int> makers(written.nodes.size(), -1);
  map.plain.assign(starts.size() - 1, true);
  for (int i = 0; i + 1 < std::ssize(starts); ++i) {
    for (int id = starts[i]; id < starts[i + 1]; ++id) {
      makers[id] = i;
      if (written.nodes[id].Is<Opaque>() || written.nodes[id].IsControl())
        map.plain[i] = false;
    }
  }
  Region numbered = written;
  for (size_t id = 0; id < numbered.nodes.size(); ++id)
    numbered.nodes[id].name = std::to_string(id);
  Region live = RemoveDeadNodes(std::move(numbered));
  std::vector<int> places(written.nodes.size(), -1);
  for (Node& node : live.nodes) {
    const int id = std::stoi(node.name);
    places[id] = static_cast<int>(map.makers.size());
    map.makers.push_back(makers[id]);
    node.name = written.nodes[id].name;
  }
  for (auto& [name, named] : map.values) {
    int& id = named.value.node;
    id = named.producer < 0 || named.producer == makers[id] ? places[id] : -1;
  }
  map.graph = WithDistinctNames(AsGraph(std::move(live), map.graph.symbols));
}

}  // namespace graft::onnx
