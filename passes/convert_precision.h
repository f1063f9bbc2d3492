#pragma once

#include "graft/ir/graph.h"

namespace graft {

// A copy whose products, attention, weights and KV cache are in `dtype`, which
// is f16 or bf16. Other arithmetic stays in f32, so norms keep their accuracy
// and mask fills stay finite; so do products that feed a sine or cosine (rotary
// angles) and constants that `dtype` cannot hold. Only the cache's inputs and
// outputs change type. A Branch is replaced by its arm 0, and varlen_attention
// keeps its types. For f16 the new casts are checked, so a Session reports an
// overflow. Weights are converted when they are first read.
absl::StatusOr<Graph> ConvertPrecision(const Graph& graph, DType dtype);

}  // namespace graft
