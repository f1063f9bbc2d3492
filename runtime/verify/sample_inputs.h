// Plausible inputs for a model, for when the user has none to give.
#pragma once

#include "graft/passes/phase.h"

namespace graft {

struct SampleShape {
  int64_t batch = 1;   // A size on the first axis of an input that has several.
  int64_t tokens = 1;  // A decoder's new tokens.
  int64_t length = 1;  // Any other size.
};

// A value for each size of the inputs: the nearest that the phase allows.
SymbolValues SampleSizes(const Graph& graph, const Phase& phase,
                         const SampleShape& shape);

// The same on every call. Inputs with the Hugging Face names get token ids,
// positions, and a mask with some padding in all rows but the first. Other
// floats are normal, booleans are mostly true, and integers are at most
// `largest`, which suits indices and lengths if it is small enough.
absl::StatusOr<TensorMap> SampleInputs(const Graph& graph,
                                       const SymbolValues& sizes,
                                       int64_t largest);

}  // namespace graft
