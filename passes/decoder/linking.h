// Sorts a model's work by how often it runs, however its files divide it.
#pragma once

#include <optional>

#include "graft/ir/graph.h"

namespace graft {

struct LinkedModel {
  // Each call. It has the names of a decoder without an encoder, and an input
  // for each output of `encoder` that it reads.
  Graph decoder;
  // Likewise for a sequence's first call, if `decoder` was not made for that.
  // It has the outputs present.*, and no cache to read.
  std::optional<Graph> first;
  // Once a request: the encoder, and all that the decoder makes of its results
  // alone. Its rows are kBatchSymbol.
  std::optional<Graph> encoder;
};

// The decoder may hold the other two: an encoder beside decoder_input_ids, or a
// first call as a branch on use_cache_branch.
absl::StatusOr<LinkedModel> LinkModel(LinkedModel files);

}  // namespace graft
