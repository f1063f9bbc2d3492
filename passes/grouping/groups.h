// Decides which ops of a resolved graph share a launch. It rewrites nothing.
#pragma once

#include <vector>

#include "graft/ir/weight_product.h"
#include "graft/passes/site.h"

namespace graft {

// Nodes that one fused op can stand for. Arm 1 of the site is still empty.
struct Group {
  Fused::Kind kind = Fused::Kind::kChain;
  Site site;
};

// What the kernels can do, and what the caller allows.
struct GroupRules {
  Fusions fusions;
  int64_t max_rows = 0;                     // Of a projection.
  std::set<std::string> attention_kernels;  // Those that can append.
  std::set<std::string> token_kernels;      // Of recurrences that can fuse.
  bool rows_only = false;                   // Chains must pass IsRowChain.
  bool integer_products = false;            // Of packed weights with i8.
  SymbolRanges symbols;
};

// Chains, projections, appends and recurrences, in the order of their
// positions. Layout ops, scalar constants, sizes and iotas are copied into each
// region that needs them, and are interior to none.
std::vector<Group> FindGroups(const Region& body, const GroupRules& rules);

// The groups of the fused ops in ir/fusions.def, each found by its folder, and
// then the addmms.
absl::StatusOr<std::vector<Group>> MatchGroups(const Region& body,
                                               const GroupRules& rules);

// The product at that node, if a kernel for packed weights or experts takes it.
std::optional<WeightProduct> FindWeightProduct(const Region& body, int matmul);
Fused::Kind KindOf(const WeightProduct& product);
absl::StatusOr<std::vector<Group>> GroupWeightProducts(const Region& body,
                                                       const GroupRules& rules);

// Whether the node is a product with a constant matrix, as it is or transposed.
bool MultipliesWeights(const Region& body, const Node& node);

// Whether the node is a product that a projection takes.
bool IsProjection(const Region& body, int id, const GroupRules& rules);

// The rows of a product's result.
Dim RowsOfProduct(const Node& product);

}  // namespace graft
