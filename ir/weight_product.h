// Products whose weights a kernel can read as they are stored: packed, chosen
// by indices, or both.
#pragma once

#include <optional>
#include <vector>

#include "graft/ir/graph.h"
#include "graft/ir/view.h"

namespace graft {

struct WeightProduct {
  std::vector<int> nodes;      // In order. The last is the matmul.
  bool weights_first = false;  // They are its left operand.
  Value rows;                  // The other one, before any cast from i8.
  // A stack of matrices, or else the operands of `packed`, before any gather.
  std::vector<Value> weights;
  std::optional<Dequantize> packed;
  // Of a stack: whether the sum runs along its last axis, or the one before.
  bool along_last = true;

  std::optional<int> gather;  // A node that chooses the matrices.
  Value indices;
  // The index for each matrix of the operand, among dense indices. Its axes are
  // the operand's leading ones, and one for matrices that lie side by side.
  View choices;
};

// Looks at shapes and layouts alone, so `weights` need not be constants.
std::optional<WeightProduct> MatchWeightProduct(const Region& region,
                                                int matmul);

// The dequantize of a matmul whose right operand is that, transposed; or none.
Value PackedWeightsOf(const Region& region, const Node& matmul);

// Whether the node is such a product, of matrices that the model holds.
bool MultipliesWeights(const Region& region, int node);

}  // namespace graft
