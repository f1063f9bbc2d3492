// Divides the keys of a decoder's caches among ranks that have the same heads
// and queries. Each attends to its own, and they merge what they get by its
// log-sum-exp.
#pragma once

#include <set>
#include <string>

#include "graft/passes/decoder/state_kinds.h"

namespace graft {

// The rows that a rank holds before a call, and 1 if it keeps the call's too.
inline constexpr const char* kHeldKeysSymbol = "held_keys";
inline constexpr const char* kKeepsSymbol = "held_new";

// Each run of `parts` ranks takes turns to keep a block of tokens. A call stays
// within one block.
struct KeySplit {
  int rank = 0;
  int ranks = 1;
  int parts = 1;
  int64_t block = 1;

  bool divides() const { return parts > 1; }
  // The rows that a rank needs. It writes a block that it does not keep behind
  // those that it does.
  int64_t RoomFor(int64_t capacity) const;
  int64_t EndOfBlock(int64_t past) const { return (past / block + 1) * block; }
  void SetSizes(int64_t past, SymbolValues& sizes) const;
};

// `graph` has the sizes of a BoundDecoder, and `forms` are the caches to
// divide. It gives those whose readers are plain causal attention.
absl::StatusOr<std::set<std::string>> SplitKeys(Graph& graph,
                                                const StateForms& forms,
                                                const KeySplit& split,
                                                int64_t capacity);

}  // namespace graft
