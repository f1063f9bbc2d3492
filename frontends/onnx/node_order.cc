#include "graft/frontends/onnx/node_order.h"

#include <absl/container/flat_hash_map.h>

#include <algorithm>
#include <queue>

#include "graft/frontends/onnx/protos.h"

namespace graft::onnx {
namespace {

void SortBody(google::protobuf::RepeatedPtrField<pb::NodeProto>& nodes) {
  absl::flat_hash_map<std::string_view, int> writers;
  for (int i = 0; i < nodes.size(); ++i) {
    for (const std::string& name : nodes[i].output()) {
      if (!name.empty()) writers.try_emplace(name, i);
    }
  }
  std::vector<std::vector<int>> readers(nodes.size());
  std::vector<int> awaited(nodes.size());
  std::priority_queue<int, std::vector<int>, std::greater<>> ready;
  for (int i = 0; i < nodes.size(); ++i) {
    for (const std::string_view name : NamesRead(nodes[i])) {
      const auto writer = writers.find(name);
      if (writer == writers.end() || writer->second == i) continue;
      readers[writer->second].push_back(i);
      ++awaited[i];
    }
    if (awaited[i] == 0) ready.push(i);
  }
  std::vector<pb::NodeProto*> sorted;
  while (!ready.empty()) {
    const int next = ready.top();
    ready.pop();
    sorted.push_back(&nodes[next]);
    for (const int reader : readers[next]) {
      if (--awaited[reader] == 0) ready.push(reader);
    }
  }
  for (int i = 0; i < nodes.size(); ++i) {
    if (awaited[i] > 0) sorted.push_back(&nodes[i]);
  }
  std::ranges::copy(sorted, nodes.pointer_begin());
}

}  // namespace

void SortNodes(pb::ModelProto& model) {
  ForEachBody(model, [](auto& body) { SortBody(*body.mutable_node()); });
}

}  // namespace graft::onnx
