// A sum of products down an axis other than the last, such as the mean pooling
// of token embeddings under a mask. Chains reduce only along rows, so without
// this the products would go through memory.
#include "graft/ir/row_chain.h"
#include "graft/passes/grouping/matchers.h"

namespace graft::fusions::weighted_sum {

std::vector<int> Match(const Region& body,
                       const std::vector<std::vector<int>>& users, int last) {
  const auto* sum = body.nodes[last].As<Reduce>();
  if (sum == nullptr || sum->kind != Reduction::kSum ||
      IsShortSum(body, body.nodes[last]))
    return {};
  const int product = body.nodes[last].operands[0].node;
  if (!body.nodes[product].Is(Fn::kMul) || users[product].size() != 1)
    return {};
  const Type& type = body.nodes[product].types[0];
  const Dim& width = type.shape.back();
  // A warp reads 32 neighbours of the last axis.
  if (sum->axis == type.rank() - 1 || !width.is_constant() ||
      width.offset() < 32 || !(IsHalf(type.dtype) || type.dtype == DType::kF32))
    return {};
  return {product, last};
}

}  // namespace graft::fusions::weighted_sum
