#include "graft/runtime/rank_memory.h"

#include <set>

#include "graft/frontends/open_files.h"
#include "graft/ir/origin.h"
#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"

namespace graft {

int64_t WeightBytes(std::span<const Graph* const> graphs) {
  std::set<const void*> seen;
  int64_t bytes = 0;
  for (const Graph* graph : graphs) {
    ForEachConstant(graph->body, [&](const Tensor& tensor) {
      if (seen.insert(tensor.identity()).second) bytes += tensor.byte_size();
    });
  }
  return bytes;
}

absl::Status CheckRoomOfRank(int ranks, int64_t weight_bytes,
                             int64_t state_bytes, int64_t room) {
  if (weight_bytes + state_bytes <= room) return absl::OkStatus();
  if (weight_bytes > room)
    return ResourceExhausted(
        "each of {} ranks would hold {} of weights, but has room for {}; take "
        "more devices, or quantise the weights",
        ranks, BytesText(weight_bytes), BytesText(room));
  return ResourceExhausted(
      "each of {} ranks would hold {} of weights and {} of cache, but has room "
      "for {}; take more devices, or lower the capacity",
      ranks, BytesText(weight_bytes), BytesText(state_bytes), BytesText(room));
}

absl::Status ReadShard(Graph graph, const InputFiles* files) {
  // It would read the weights of the whole model again.
  graph.origin = nullptr;
  return files != nullptr ? ReadWeights(graph, *files) : absl::OkStatus();
}

}  // namespace graft
