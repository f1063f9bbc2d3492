// What a decoder keeps from one call of its model to the next.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "graft/ir/enum_names.h"
#include "graft/ir/type.h"

namespace graft {

enum class StateKind : uint8_t {
  kGrowing,    // It gains a row for each token.
  kWindowed,   // Likewise, but only its last rows are read.
  kFixed,      // It has room for so many tokens, and is written by position.
  kRecurrent,  // It starts as zeros, and each call rewrites it whole.
};

constexpr auto EnumNames(StateKind) {
  return std::array{"growing", "windowed", "fixed", "recurrent"};
}

struct StateTensor {
  std::string name;  // Of its input.
  StateKind kind = StateKind::kGrowing;
  Type type;  // As it is held, for the whole batch.
  int64_t bytes = 0;
  // If it is windowed, the rows that a token reads, with its own.
  int64_t window = 0;

  bool operator==(const StateTensor&) const = default;
};

// In the order of the model's inputs. Empty for a model that is run on the
// whole sequence at every step.
using StateTable = std::vector<StateTensor>;

inline int64_t BytesOf(const StateTable& table) {
  int64_t bytes = 0;
  for (const StateTensor& tensor : table) bytes += tensor.bytes;
  return bytes;
}

}  // namespace graft
