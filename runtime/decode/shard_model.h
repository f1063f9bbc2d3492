// Shards a decoder whose proofs are done. They hold for each rank's part too.
#pragma once

#include "graft/passes/shard.h"
#include "graft/runtime/decode/decoder_model.h"

namespace graft {

struct ShardRequest {
  int ranks = 2;
  std::vector<int> written;
  std::optional<bool> split_keys;  // As in RankOptions.
  std::optional<int64_t> room;     // The bytes that a rank has.
};

struct ShardedDecoder {
  std::vector<DecoderModel> models;  // Of the written ranks.
  std::vector<Split> splits;
  // What each rank holds.
  int64_t weight_bytes = 0;
  StateTable state;
  Graph step;  // Of the first.
};

absl::StatusOr<ShardedDecoder> ShardDecoder(const DecoderModel& model,
                                            const DecoderOptions& options,
                                            const ShardRequest& request);

// The model for each of the device's ranks in this process, with its weights
// read. A cache that is `flexible` need not fit.
absl::StatusOr<std::vector<DecoderModel>> ModelsFor(
    DecoderModel model, const InputFiles* files, const DecoderOptions& options,
    const Device& device, bool flexible);

absl::Status ReadWeights(const DecoderModel& model, const InputFiles* files);

}  // namespace graft
