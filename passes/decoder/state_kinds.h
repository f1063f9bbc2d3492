// Tells the kind of each of a decoder's state tensors from how it is written.
#pragma once

#include <map>
#include <string>

#include "graft/ir/decoder_names.h"
#include "graft/passes/state_table.h"

namespace graft {

// Here a tensor is windowed only if the model itself drops its older rows.
struct StateForm {
  StateKind kind = StateKind::kGrowing;
  int axis = 0;      // Of its tokens, if it is growing or windowed.
  int64_t kept = 0;  // The rows that the model keeps of a windowed one.
};

// By the name of the input.
using StateForms = std::map<std::string, StateForm>;

// Whatever has no other kind counts as fixed.
StateForms FindStateForms(const Graph& model);

// The same model, in which a state that is only widened on its way out and
// narrowed on its way in stays narrow.
absl::StatusOr<Graph> WithNarrowState(const Graph& model);

// The same model, but that it gives its windowed tensors with all their rows.
absl::StatusOr<Graph> WithAllRows(Graph model, const StateForms& forms);

}  // namespace graft
