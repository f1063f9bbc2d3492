// Derives the graph for a part of a prompt from a step of one token.
#pragma once

#include "graft/ir/graph.h"

namespace graft {

// A step on padded rows has this as its last result, bool[batch, 1].
inline constexpr const char* kRealTokens = "real_tokens";

struct UnrollOptions {
  int64_t most_tokens = 1;
  // Whether recurrences take their queries, keys and values in bf16, if the
  // model's products are in bf16. Their states and gates stay f32.
  bool narrow = false;
};

// `step` has the sizes of a BoundDecoder with a fixed batch. Its inputs are
// input_ids, caches and states, and its first result is the last logits. The
// graph that this gives has the same inputs and results for `new` tokens, and
// differs only by rounding from as many steps.
//
// Attention becomes causal, a recurrence takes all tokens in one op, and a
// state of the last few inputs becomes windows on a sequence. Any other use of
// a state is an error that names the node.
//
// Padding comes first in a row, and leaves its states zero. The graph has no
// result kRealTokens.
absl::StatusOr<Graph> UnrollTokens(const Graph& step,
                                   const UnrollOptions& options);

}  // namespace graft
