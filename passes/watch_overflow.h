// Finds out, while a graph that was narrowed to f16 runs, whether it overflows.
#pragma once

#include <string>
#include <vector>

#include "graft/ir/graph.h"

namespace graft {

// Whether it has a checked Cast.
bool IsNarrowedToF16(const Region& region);

// An overflow is an infinity that an f16 product or cast makes from finite
// operands, whatever becomes of it later. One that comes from an input, or from
// arithmetic in f32, is part of the model's own answer.
class OverflowWatch {
 public:
  // Watches nothing.
  OverflowWatch() = default;

  // Gives a straight graph one more result. Both arms of a Branch are watched,
  // so attention is fused first.
  static absl::StatusOr<OverflowWatch> AddTo(Graph& graph);

  // Takes that result out of a run's, and names the op if it reports one.
  absl::Status Check(TensorMap& results) const;

 private:
  std::string result_;
  std::vector<std::string> ops_;  // The result counts them from 1.
};

// Takes the marks off, for a graph that is only timed or compared.
void Uncheck(Region& region);

}  // namespace graft
