#pragma once

#include <vector>

#include "graft/lowering/program.h"

namespace graft {

// Where an input or an output lives, in one of the caller's buffers.
struct Placement {
  int buffer = 0;
  Dim offset;
  Shape strides;  // Empty: dense.
};

struct LoweringOptions {
  std::vector<Placement> inputs;
  // An output may share an input's buffer. If it is that input with more joined
  // on, only the new part is written: an in-place append. Otherwise it is
  // written once everything else has run.
  std::vector<Placement> outputs;
  LiveSymbols live;
  RunTraits traits;
  // Stores the constant matrices that a projection or a product of experts
  // could stream by column.
  bool weights_by_column = false;
  std::vector<SizeCheck> checks;  // Besides those of the graph's own ops.
};

// Turns a graph without Branches into instructions, and lays out their scratch
// memory.
absl::StatusOr<Program> Lower(const Graph& graph,
                              const LoweringOptions& options);

// Whether it is a fused instruction whose region passes IsRowChain.
bool HasRowChain(const Instruction& instruction);

// The same work, with the ops of its region in place of each other fused
// instruction that is no WeightProduct.
absl::StatusOr<Program> ExpandRegions(Program program);

}  // namespace graft
