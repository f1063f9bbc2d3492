// A decoder's graph, with what is proved of it.
#pragma once

#include "graft/passes/decoder/invariance.h"
#include "graft/runtime/decoder.h"

namespace graft {

struct DecoderModel {
  BoundDecoder bound;
  Invariance invariance;

  // Fails unless the model takes `options.batch` rows.
  static absl::StatusOr<DecoderModel> From(const Graph& graph,
                                           const DecoderOptions& options);

  int64_t capacity() const { return bound.capacity; }
  // Whether a token's cache entries are the same whichever of these lengths the
  // sequence has when they are computed, and in whatever call.
  bool IsSteady(const Range& lengths) const;
  // Whether the model takes another branch within these lengths. What is in
  // the cache is then of no use.
  bool Switches(const Range& lengths) const;

  // Fails if the model has no position for a sequence's last token.
  absl::Status CheckPositions(int64_t length) const;
  // The error for logits that no token can be picked from.
  absl::Status BadLogits(size_t sequence, size_t length) const;
};

}  // namespace graft
