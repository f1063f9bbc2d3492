// Reads the elementwise work between the first contraction and the softmax.
#pragma once

#include <limits>
#include <vector>

#include "graft/passes/decision.h"
#include "graft/passes/recognition/operands.h"

namespace graft {

// One node on the way from the contraction to the softmax.
struct ScoreStep {
  int node = 0;
  int scores_operand = 0;
  IndexMap map;  // Of the node's result.
};

struct SideTensor {
  Mapped operand;
  bool negated = false;
};

// select(all masks, gain * f(scale * s) + all biases, mask_fill), where f is
// tanh or nothing.
struct ScoreFunction {
  double scale = 1;
  bool has_tanh = false;
  double gain = 1;
  std::vector<SideTensor> biases;
  std::vector<SideTensor> masks;
  double mask_fill = -std::numeric_limits<double>::infinity();

  // Applies a step to the function so far. False if the result does not have
  // the form above.
  bool Absorb(const Region& region, const ScoreStep& step);
};

}  // namespace graft
