// Tensor parallelism: writes a graph for each rank, with its share of the
// weights and the collective ops that join the results. It knows no model.
#pragma once

#include <array>
#include <memory>
#include <string>
#include <vector>

#include "graft/ir/graph.h"

namespace graft {

inline constexpr std::string_view kShardPass = "shard";

// A product or a table of which each rank holds a share.
struct Split {
  enum class Kind : uint8_t {
    // These three end a block whose first products are cut by their outputs.
    // They are cut by their inputs, and an all-reduce follows.
    kHeads,
    kProjections,
    kExperts,  // Every rank has a share of each.
    // These are cut by their outputs, and an all-gather follows.
    kOutputs,
    kTable,
  };

  std::string node;
  Kind kind = Kind::kProjections;
  int64_t extent = 0;  // Of the axis that is cut.
  // Above extent / ranks if the axis has no such parts. Shares then overlap.
  int64_t share = 0;

  bool sums() const { return kind < Kind::kOutputs; }
};

constexpr auto EnumNames(Split::Kind) {
  return std::array{"heads", "projections", "experts", "outputs", "table"};
}

struct StateCuts;
class TensorParts;

struct ShardOptions {
  int ranks = 2;
  std::vector<int> written;  // The ranks to write graphs for; empty for all.
  // A rank's past_key_values.* and present.* are its own share of them.
  // Otherwise each graph has the inputs and outputs of the whole.
  bool keeps_state = false;
  // Of another graph, which reads the present.* of this one.
  std::shared_ptr<const StateCuts> state;
  // Ranks that hold the same heads of a cache get the same queries too, so that
  // they can divide its keys.
  bool for_split_keys = false;
  // Of an earlier sharding, whose parts of the same weights are used again.
  std::shared_ptr<TensorParts> parts;
};

struct Sharding {
  // Their weights are read when they are first looked at.
  std::vector<Graph> graphs;
  std::vector<Split> splits;
  std::shared_ptr<const StateCuts> state;
  std::shared_ptr<TensorParts> parts;
  // Each run of so many ranks computes the same from the caches that grow.
  int copies = 1;
};

// The graphs have the same shapes and collectives. Arms are dropped.
absl::StatusOr<Sharding> Shard(const Graph& graph, const ShardOptions& options);

}  // namespace graft
