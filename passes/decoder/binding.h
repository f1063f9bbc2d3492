// Gives the sizes of a decoder's inputs their meaning.
#pragma once

#include <set>
#include <string>

#include "graft/passes/decoder/state_kinds.h"

namespace graft {

// The rows of a call, the columns already in the cache, and those it adds.
inline constexpr const char* kBatchSymbol = "batch";
inline constexpr const char* kPastSymbol = "past";
inline constexpr const char* kNewSymbol = "new";
// The tokens of the same prompt that follow a call's own.
inline constexpr const char* kLaterSymbol = "later";
// How many of the last columns a call gives logits for, which is 0 or 1.
inline constexpr const char* kLastSymbol = "last";
// Starts the symbol for the rows that a windowed cache holds before a call.
inline constexpr const char* kHeldPrefix = "held_";

// Whether a step gives a symbol of this name a meaning of its own.
bool IsStepSymbol(const std::string& name);
// Whether this input says where a call's tokens are.
bool IsPositionInput(const std::string& name);

struct BoundDecoder {
  Graph graph;  // Its sizes are in terms of the symbols above.
  // Without any, the model is run on the whole sequence at every step. The
  // graph gives the windowed ones with all their rows.
  StateForms state;
  int64_t capacity = 0;  // The one asked for, unless the model fixes its own.
  // The inputs that an encoder gives. Their sizes keep their names.
  std::set<std::string> encoded;
  // Whether it is the first call of a model with a cache, which it gives whole
  // as present.*. It has no `state` of its own.
  bool opens = false;

  bool Has(StateKind kind) const;
  // The extents of input_ids. Either is a constant if the model has it so.
  const Dim& rows() const;
  const Dim& tokens() const;
  // Limits it to one new token a call.
  absl::Status TakeOneToken();
};

// Whether its activations can overflow, as those of few trained models do in
// any other type.
bool ComputesInF16(const Graph& graph);

// `model` has the names of ir/decoder_names.h.
absl::StatusOr<BoundDecoder> BindDecoder(const Graph& model, int64_t capacity,
                                         std::set<std::string> encoded = {});

}  // namespace graft
