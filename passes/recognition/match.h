// Attention as the graph spells it, with every axis identified.
#pragma once

#include <vector>

#include "graft/passes/recognition/score_function.h"
#include "graft/passes/site.h"

namespace graft {

struct Match {
  FactorTable factors;
  Factors keys;      // The axis that is normalised and then contracted.
  Factors rows;      // The query operand's free axis.
  Factors features;  // Contracted between query and key.
  Factors channels;  // The value operand's free axis.
  IndexMap scores;   // At the softmax.
  Source query;
  Source key;
  Source value;
  DType score_dtype = DType::kF32;  // Of the first contraction.
  ScoreFunction function;
  EmptyRow empty_row = EmptyRow::kNan;
  Mapped result;  // The second contraction.
  // Nodes that hold scores or probabilities, or test them.
  std::vector<int> chain;
};

// Adds the `attention` op that computes the match, with the layout ops around
// it, and returns what stands for `match.result`.
Value BuildFusedArm(const Region& region, Match& match, ArmBuilder& arm);

}  // namespace graft
