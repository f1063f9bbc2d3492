// Writes the pieces of a step as the inputs of a packed graph.
#pragma once

#include "graft/runtime/engine/packed_model.h"

namespace graft::engine {

struct StepInputs {
  const PackedStep& step;
  const Parcel::Fields& fields;
  const SymbolValues& sizes;
  size_t first_group = 0;            // Among a request's tables.
  std::span<const int64_t> windows;  // Of its groups.
  // A draft model may lack the last few tokens, and gets its own last instead.
  int64_t vocabulary = 0;
};

// It pads the step to its sizes, and gives each piece its row.
void WriteStep(const StepInputs& inputs, Batch& batch);

}  // namespace graft::engine
