// Describes every value of a decoder, from its inputs on.
#pragma once

#include <vector>

#include "graft/passes/decoder/binding.h"
#include "graft/passes/decoder/description.h"

namespace graft::dependence {

// An operand that is a function of the length alone, at the node where that
// function can no longer be followed.
struct LengthRead {
  int node = 0;
  size_t operand = 0;
  Dim value;   // In terms of kLength, as is the next.
  Dim effect;  // The node's result changes with the length only if this does.
};

// A table with an entry for each position.
struct PositionTable {
  int node = 0;
  int64_t positions = 0;
};

struct Trace {
  Frame frame;
  // For each node, its results. Reads of the length count as constants.
  std::vector<std::vector<Description>> values;
  std::vector<LengthRead> reads;
  std::optional<PositionTable> table;  // The shortest.
  // The recurrent inputs that hold a value for each of the last few tokens, as
  // those of a short convolution do, and the axis of those.
  std::map<std::string, int64_t> shifted;
  // Those that are the state of one recurrence, which gives them back.
  std::set<std::string> threaded;

  const Description& operator[](Value value) const {
    return values[value.node][value.index];
  }
};

// Both take it that the cache holds values without any Influence, which the
// caller checks of what is put there. The graph's nodes have no regions.
Trace TraceEqualRows(const BoundDecoder& decoder);
// For rows padded on the left. `reads` are those of the first.
Trace TracePaddedRows(const BoundDecoder& decoder,
                      std::vector<LengthRead> reads);

}  // namespace graft::dependence
