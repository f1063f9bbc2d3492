// A decoder's graphs, with what is proved of them.
#pragma once

#include "graft/passes/decoder/invariance.h"
#include "graft/runtime/decode/step_graph.h"
#include "graft/runtime/decoder.h"

namespace graft {

struct DecoderModel {
  BoundDecoder bound;
  // For a sequence's first call, if the model has a graph for that.
  std::optional<BoundDecoder> first;
  std::optional<Graph> encoder;
  GenerationConfig config;
  Invariance invariance;      // Of both decoders together.
  bool may_overflow = false;  // Some part computes in f16.
  KeySplit keys;

  // Fails unless the model takes `options.batch` rows, or one at a time.
  static absl::StatusOr<DecoderModel> From(const GenerativeModel& given,
                                           const DecoderOptions& options);

  // The same, for a request of these sizes, and for others up to the next
  // powers of two.
  DecoderModel SizedFor(const SymbolValues& sizes) const;
  bool Takes(const SymbolValues& sizes) const;

  StepOptions StepFor(const DecoderOptions& options, RowLayout rows) const;

  // Whether only a sequence's first Feed runs as one call, and all that follows
  // token by token.
  bool FeedsBySteps() const {
    return invariance.parts && bound.Has(StateKind::kRecurrent);
  }
  int64_t capacity() const { return bound.capacity; }
  // Whether a token's cache entries are the same whichever of these lengths the
  // sequence has when they are computed, and in whatever call.
  bool IsSteady(const Range& lengths) const;
  // Whether the model takes another branch within these lengths. What is in
  // the cache is then of no use.
  bool Switches(const Range& lengths) const;

  // Fails if the model has no position for a sequence's last token.
  absl::Status CheckPositions(int64_t length) const;
};

// The error for logits that no token can be picked from.
absl::Status BadLogits(int64_t sequence, size_t length, bool may_overflow);

}  // namespace graft
