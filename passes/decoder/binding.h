// Gives the sizes of a decoder's inputs their meaning.
#pragma once

#include "graft/ir/graph.h"

namespace graft {

// The rows of a call, the columns already in the cache, and those it adds.
inline constexpr const char* kBatchSymbol = "batch";
inline constexpr const char* kPastSymbol = "past";
inline constexpr const char* kNewSymbol = "new";

enum class CacheKind : uint8_t {
  kAbsent,   // The model is run on the whole sequence at every step.
  kGrowing,  // New keys are joined on.
  kFixed,
};

struct BoundDecoder {
  Graph graph;  // Its sizes are in terms of the symbols above.
  CacheKind cache = CacheKind::kAbsent;
  int64_t capacity = 0;  // The one asked for, unless the model fixes its own.

  // The extents of input_ids. Either is a constant if the model has it so.
  const Dim& rows() const;
  const Dim& tokens() const;
  // Whether its activations can overflow, as those of few trained models do in
  // any other type.
  bool ComputesInF16() const;
};

// `model` has the names of ir/decoder_names.h.
absl::StatusOr<BoundDecoder> BindDecoder(const Graph& model, int64_t capacity);

}  // namespace graft
