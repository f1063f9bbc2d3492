// A fused op, in the form that kernels are written from.
#pragma once

#include <algorithm>
#include <vector>

#include "graft/ir/weight_product.h"

namespace graft {

// One or two products of a projection, whose columns meet in its epilogue.
struct Bundle {
  std::vector<int> products;  // Nodes of the region.
  std::vector<int> results;   // Positions among the region's results.
};

// Positions among the inputs of an addmm.
struct AddmmInputs {
  size_t rows = 0;
  size_t weights = 0;
  std::optional<size_t> bias;
  std::optional<size_t> residual;
};

struct FusedRegion {
  Fused::Kind kind = Fused::Kind::kChain;
  // That of an append ends at the query, the last key and the last value of
  // `attention`. That of a recurrence holds the op, as node `recurrence`.
  Region region;
  // Results outside the bundles are values of the prologue.
  std::vector<Bundle> bundles;
  std::variant<Attention, VarlenAttention> attention;
  AddmmInputs addmm;
  std::optional<WeightProduct> product;  // Of packed weights, or of experts.
  int recurrence = -1;

  // Among the region's parameters.
  size_t PositionOf(Value parameter) const {
    const std::vector<Value> all = region.parameters();
    return std::find(all.begin(), all.end(), parameter) - all.begin();
  }
  // Of a product of a projection: its dequantize if any, and the positions of
  // that op's operands or else of the matrix.
  const Dequantize* PackingOf(int matmul) const;
  std::vector<size_t> WeightsOf(int matmul) const;
};

// For a fused op that FuseKernels made. `operands` gets the operand of the node
// behind each parameter of the result.
FusedRegion KernelFormOf(const Node& node, std::vector<Value>& operands);

// What the kernel of such a product reads, and where it writes. `parameters`
// and `result` are those of its region.
struct ProductViews {
  // Rows [..., m, depth]; the operands of the dequantize, or else a stack
  // [experts, depth, n]; with a prologue, the region's parameters; and any
  // indices [...].
  std::vector<View> inputs;
  View output;  // [..., m, n]
};

// Its indices must be dense.
ProductViews ViewsOfProduct(const FusedRegion& fused,
                            std::span<const View> parameters, View result);

// The operand of a node that a parameter of its region stands for.
Value OperandBehind(const Node& node, Value parameter);

}  // namespace graft
