// Finds the products that read packed weights or chosen experts where they lie.
#include <algorithm>

#include "graft/ir/support/status.h"
#include "graft/passes/grouping/draft.h"

namespace graft {
namespace {

// So that the sum of a row fits an i32.
constexpr int64_t kMaxIntegerDepth = 1 << 15;

bool IsAdmitted(const Region& body, const WeightProduct& product) {
  const DType dtype = body.nodes[product.nodes.back()].types[0].dtype;
  const bool floats = IsHalf(dtype) || dtype == DType::kF32;
  const Dim elements = ElementCount(body.type(product.weights[0]).shape);
  if (!elements.is_constant() || elements == 0) return false;
  if (!product.packed)
    return floats && body.BehindLayout(product.weights[0]).Is<Constant>();
  const Dequantize& op = *product.packed;
  if (body.type(product.weights[0]).shape.end()[-2] != kPanelRows ||
      !std::ranges::all_of(product.weights, [&](Value part) {
        return body.node(part).Is<Constant>();
      }))
    return false;
  return floats || (body.type(product.rows).dtype == DType::kI8 &&
                    op.codebook == Codebook::kInteger && op.group >= op.depth &&
                    op.depth <= kMaxIntegerDepth);
}

// Other products may share all but the matmul, so only that leaves the graph.
absl::StatusOr<Site> SiteOfProduct(const Region& body,
                                   const WeightProduct& product) {
  const int matmul = product.nodes.back();
  Site site{matmul, {{matmul}}, {matmul}};
  for (const int id : product.nodes) {
    for (const Value operand : body.nodes[id].operands) {
      if (!std::ranges::binary_search(product.nodes, operand.node) &&
          std::ranges::count(site.operands, operand) == 0)
        site.operands.push_back(operand);
    }
  }
  GRAFT_ASSIGN_OR_RETURN(
      site.original, CopyNodes(body, product.nodes, site.operands, site.roots));
  return site;
}

}  // namespace

void grouping::LimitNarrowing(Region& region, const GroupRules& rules) {
  for (Node& node : region.nodes) {
    if (auto* op = std::get_if<Dequantize>(&node.op))
      op->narrows = op->narrows && rules.fusions.contains(Fusion::kNarrowing);
  }
}

Fused::Kind KindOf(const WeightProduct& product) {
  return product.gather ? Fused::Kind::kExpertProduct
                        : Fused::Kind::kPackedProduct;
}

std::optional<WeightProduct> FindWeightProduct(const Region& body, int matmul) {
  std::optional<WeightProduct> product = MatchWeightProduct(body, matmul);
  return product && IsAdmitted(body, *product) ? product : std::nullopt;
}

absl::StatusOr<std::vector<Group>> GroupWeightProducts(
    const Region& body, const GroupRules& rules) {
  std::vector<Group> groups;
  for (int id = 0; id < std::ssize(body.nodes); ++id) {
    const std::optional<WeightProduct> product = FindWeightProduct(body, id);
    if (!product || IsProjection(body, id, rules) ||
        (!rules.integer_products && !IsFloat(body.nodes[id].types[0].dtype)) ||
        !rules.fusions.contains(product->gather ? Fusion::kExpertProducts
                                                : Fusion::kPackedProducts))
      continue;
    GRAFT_ASSIGN_OR_RETURN(Site site, SiteOfProduct(body, *product));
    grouping::LimitNarrowing(site.original, rules);
    groups.push_back({KindOf(*product), std::move(site)});
  }
  return groups;
}

}  // namespace graft
