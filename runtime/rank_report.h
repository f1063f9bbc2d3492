// What a model would be on several devices, which need not be there.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "graft/passes/shard.h"
#include "graft/runtime/decoder.h"

namespace graft {

struct RankReport {
  int ranks = 1;
  std::vector<Split> splits;
  int key_parts = 1;  // So many ranks divide the keys of each cache.
  int64_t whole_weight_bytes = 0;
  // The rest is of each rank.
  int64_t weight_bytes = 0;
  StateTable state;
  std::optional<int64_t> memory_bytes;
  // For one token of one sequence, with the ranks in a ring.
  int64_t all_reduces = 0;
  int64_t all_gathers = 0;
  int64_t sent_bytes = 0;
  Graph graph;  // Of rank 0.
};

// It refuses a model that does not fit `ranks` such devices.
absl::StatusOr<RankReport> ReportRanks(const Graph& model,
                                       const DeviceInfo& device, int ranks,
                                       const DecoderOptions& options,
                                       std::optional<bool> split_keys);

}  // namespace graft
