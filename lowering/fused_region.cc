#include "graft/lowering/fused_region.h"

#include <map>

namespace graft {
namespace {

// Products are in one bundle if some op reads both.
std::vector<Bundle> BundlesOf(const Region& region) {
  constexpr int kPrologue = -1;
  // For each node, the first product of its bundle.
  std::vector<int> first(region.nodes.size(), kPrologue);
  for (int id = 0; id < std::ssize(first); ++id) {
    if (region.nodes[id].Is<MatMul>()) first[id] = id;
    for (const Value operand : region.nodes[id].operands) {
      const int other = first[operand.node];
      if (first[id] == kPrologue) first[id] = other;
      if (other == kPrologue) continue;
      const int earlier = std::min(other, first[id]);
      const int later = std::max(other, first[id]);
      std::ranges::replace(first, later, earlier);
    }
  }
  std::map<int, Bundle> by_first;
  for (int id = 0; id < std::ssize(first); ++id) {
    if (region.nodes[id].Is<MatMul>())
      by_first[first[id]].products.push_back(id);
  }
  for (int i = 0; i < std::ssize(region.results); ++i) {
    if (const int product = first[region.results[i].node]; product != kPrologue)
      by_first[product].results.push_back(i);
  }
  std::vector<Bundle> bundles;
  bundles.reserve(by_first.size());
  for (auto& [product, bundle] : by_first) bundles.push_back(std::move(bundle));
  return bundles;
}

AddmmInputs InputsOfAddmm(const FusedRegion& fused) {
  const Region& region = fused.region;
  AddmmInputs inputs;
  for (const Node& node : region.nodes) {
    if (node.Is<MatMul>()) {
      inputs = {fused.PositionOf(node.operands[0]),
                fused.PositionOf(node.operands[1])};
    } else if (node.Is(Fn::kAdd)) {
      const Value addend =
          node.operands[region.node(node.operands[0]).Is<Parameter>() ? 0 : 1];
      (IsBias(region.type(addend), node.types[0].shape.back())
           ? inputs.bias
           : inputs.residual) = fused.PositionOf(addend);
    }
  }
  return inputs;
}

// Leaves what leads to the query and to the new key and value.
void SplitOffAttention(FusedRegion& fused, std::vector<Value>& operands) {
  Region& region = fused.region;
  const Node& attention = region.node(region.results[0]);
  const std::vector<Value>& given = attention.operands;
  if (const auto* packed = attention.As<VarlenAttention>()) {
    fused.attention = *packed;
    region.results = {given[0], *packed->Find(VarlenInput::kKey, given),
                      *packed->Find(VarlenInput::kValue, given)};
  } else {
    fused.attention = *attention.As<Attention>();
    region.results = {given[0], region.node(given[1]).operands[1],
                      region.node(given[2]).operands[1]};
  }
  region = RemoveDeadNodes(std::move(region));
  const std::vector<std::vector<int>> users = FindUsers(region);
  const std::vector<Value> parameters = region.parameters();
  std::vector<Value> kept;
  for (size_t i = 0; i < parameters.size(); ++i) {
    if (users[parameters[i].node].empty()) {
      // No longer a parameter, so it is dropped as dead.
      region.nodes[parameters[i].node].op = Size{};
    } else {
      kept.push_back(operands[i]);
    }
  }
  region = RemoveDeadNodes(std::move(region));
  operands = std::move(kept);
}

}  // namespace

const Dequantize* FusedRegion::PackingOf(int matmul) const {
  const Value packed = PackedWeightsOf(region, region.nodes[matmul]);
  return packed.valid() ? region.node(packed).As<Dequantize>() : nullptr;
}

std::vector<size_t> FusedRegion::WeightsOf(int matmul) const {
  const Value packed = PackedWeightsOf(region, region.nodes[matmul]);
  if (!packed.valid()) return {PositionOf(region.nodes[matmul].operands[1])};
  std::vector<size_t> positions;
  for (const Value operand : region.node(packed).operands)
    positions.push_back(PositionOf(operand));
  return positions;
}

FusedRegion KernelFormOf(const Node& node, std::vector<Value>& operands) {
  FusedRegion fused{node.As<Fused>()->kind, node.regions[0]};
  operands = node.operands;
  if (fused.kind == Fused::Kind::kProjection)
    fused.bundles = BundlesOf(fused.region);
  if (fused.kind == Fused::Kind::kAppend) SplitOffAttention(fused, operands);
  if (fused.kind == Fused::Kind::kRecurrence)
    fused.recurrence = fused.region.results[1].node;
  if (fused.kind == Fused::Kind::kAddmm) fused.addmm = InputsOfAddmm(fused);
  if (fused.kind == Fused::Kind::kPackedProduct ||
      fused.kind == Fused::Kind::kExpertProduct)
    fused.product =
        MatchWeightProduct(fused.region, fused.region.results[0].node);
  return fused;
}

ProductViews ViewsOfProduct(const FusedRegion& fused,
                            std::span<const View> parameters, View result) {
  const WeightProduct& product = *fused.product;
  const auto given = [&](Value x) { return parameters[fused.PositionOf(x)]; };
  const Type& type = fused.region.type(product.rows);
  const bool in_memory = fused.region.node(product.rows).Is<Parameter>();
  View rows = in_memory ? given(product.rows)
                        : View{result.buffer, type.dtype, 0, type.shape,
                               DenseStrides(type.shape)};
  if (product.weights_first) {
    rows = rows.WithAxisLast(rows.rank() - 2);
    result = result.WithAxisLast(result.rank() - 2);
  }
  // Matrices that lie side by side get an axis before the last two.
  const auto insert_axis = [](View& view, const Dim& extent,
                              const Dim& stride) {
    view.shape.insert(view.shape.end() - 2, extent);
    view.strides.insert(view.strides.end() - 2, stride);
  };
  const Dim columns =
      product.packed
          ? Dim(product.packed->rows)
          : given(product.weights[0]).shape[product.along_last ? 1 : 2];
  result.shape.back() = columns;
  insert_axis(result, product.choices.shape.back(),
              result.strides.back() * columns);
  insert_axis(rows, 1, 0);
  Shape shape = result.shape;
  shape.back() = rows.shape.back();
  ProductViews views{{rows.BroadcastTo(shape)}, result};
  for (const Value part : product.weights) views.inputs.push_back(given(part));
  if (!product.packed && product.along_last)
    views.inputs.back() = views.inputs.back().WithAxisLast(1);
  // With a prologue the rows are only a shape, and the kernel reads these.
  if (!in_memory)
    views.inputs.insert(views.inputs.end(), parameters.begin(),
                        parameters.end());
  if (!product.gather) return views;
  View indices = given(product.indices);
  indices.shape = product.choices.shape;
  indices.strides = product.choices.strides;
  views.inputs.push_back(indices.BroadcastTo({shape.begin(), shape.end() - 2}));
  return views;
}

Value OperandBehind(const Node& node, Value parameter) {
  const std::vector<Value> all = node.regions[0].parameters();
  return node.operands[std::ranges::find(all, parameter) - all.begin()];
}

}  // namespace graft
