// Finds the products that read packed weights or chosen experts where they lie.
#include <algorithm>
#include <iterator>
#include <set>

#include "graft/ir/support/status.h"
#include "graft/passes/grouping/draft.h"

namespace graft {
namespace {

// So that the sum of a row fits an i32.
constexpr int64_t kMaxIntegerDepth = 1 << 15;
constexpr int64_t kMostComputedRows = 16;

using Users = std::vector<std::vector<int>>;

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

// Each tile of columns works its rows out again, so they must be few.
bool MayHavePrologue(const Region& body, const WeightProduct& product,
                     const GroupRules& rules) {
  const Type& rows = body.type(product.rows);
  const Dim& depth = rows.shape.end()[product.weights_first ? -2 : -1];
  return product.gather && IsFloat(rows.dtype) && rules.max_rows > kFewRows &&
         rules.fusions.contains(Fusion::kPrologues) &&
         ElementCount(rows.shape).Bounds(rules.symbols).max <=
             kMostComputedRows * depth.offset();
}

// The elementwise ops and gathers that only the product's rows need, in order,
// with the layout ops between them. None if they would have shared the launch
// of a projection or of a reduction.
std::vector<int> FindPrologue(const Region& body, const Users& users,
                              const WeightProduct& product,
                              const GroupRules& rules) {
  if (!MayHavePrologue(body, product, rules)) return {};
  std::set<int> found = {product.nodes.back()};
  std::set<int> wanted = {product.rows.node};
  while (!wanted.empty()) {
    const int id = wanted.extract(*wanted.rbegin()).value();
    const Node& node = body.nodes[id];
    const bool alone = std::ranges::all_of(users[id], [&](int user) {
      return found.contains(user) && !(body.nodes[user].Is<Gather>() &&
                                       body.nodes[user].operands[0].node == id);
    });
    if (!alone) continue;
    if (node.Is<Reduce>() || IsProjection(body, id, rules) ||
        std::ssize(found) > grouping::kMaxMembers)
      return {};
    if (!node.IsLayout() && !node.Is<Elementwise>() && !node.Is<Cast>() &&
        !node.Is<Gather>())
      continue;
    found.insert(id);
    for (const Value operand : node.operands) wanted.insert(operand.node);
  }
  found.erase(product.nodes.back());
  std::vector<int> prologue;
  std::set<Value> inputs;
  size_t moves = 0;
  for (const int id : found) {
    const Node& node = body.nodes[id];
    const auto outside = [&](Value operand) {
      return !std::ranges::binary_search(prologue, operand.node);
    };
    // A layout of what is in memory stays outside, as a view.
    if (node.IsLayout() && outside(node.operands[0])) continue;
    std::ranges::copy_if(node.operands, std::inserter(inputs, inputs.end()),
                         outside);
    moves += node.IsLayout() || node.Is<Gather>();
    prologue.push_back(id);
  }
  // The kernel takes the weights twice, and they may be six tensors.
  if (moves > grouping::kMaxMoves || std::ssize(inputs) > kMaxFusedInputs / 2)
    return {};
  return prologue;
}

// Other products may share all but the matmul and the prologue, so only those
// leave the graph.
absl::StatusOr<Site> SiteOfProduct(const Region& body,
                                   const WeightProduct& product,
                                   const std::vector<int>& prologue) {
  const int matmul = product.nodes.back();
  Site site{matmul, {{matmul}}, prologue};
  site.interior.push_back(matmul);
  std::set<int> nodes(product.nodes.begin(), product.nodes.end());
  for (const int id : prologue) {
    nodes.insert(id);
    const Node& node = body.nodes[id];
    for (const Value operand : node.operands) {
      if (node.Is<Elementwise>() && grouping::IsFree(body.node(operand)))
        nodes.insert(operand.node);
    }
  }
  for (const int id : nodes) {
    for (const Value operand : body.nodes[id].operands) {
      if (!nodes.contains(operand.node) &&
          std::ranges::count(site.operands, operand) == 0)
        site.operands.push_back(operand);
    }
  }
  GRAFT_ASSIGN_OR_RETURN(
      site.original, CopyNodes(body, std::vector(nodes.begin(), nodes.end()),
                               site.operands, site.roots));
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
  const Users users = FindUsers(body);
  std::vector<Group> groups;
  for (int id = 0; id < std::ssize(body.nodes); ++id) {
    const std::optional<WeightProduct> product = FindWeightProduct(body, id);
    if (!product || IsProjection(body, id, rules) ||
        (!rules.integer_products && !IsFloat(body.nodes[id].types[0].dtype)) ||
        !rules.fusions.contains(product->gather ? Fusion::kExpertProducts
                                                : Fusion::kPackedProducts))
      continue;
    GRAFT_ASSIGN_OR_RETURN(
        Site site, SiteOfProduct(body, *product,
                                 FindPrologue(body, users, *product, rules)));
    grouping::LimitNarrowing(site.original, rules);
    groups.push_back({KindOf(*product), std::move(site)});
  }
  return groups;
}

}  // namespace graft
