#include "graft/ir/weight_product.h"

#include <algorithm>

namespace graft {
namespace {

constexpr size_t kMaxLayoutOps = 8;

bool ChoosesAlongFirstAxis(const Node& node) {
  return node.Is<Gather>() && node.As<Gather>()->axis == 0 &&
         node.operands.size() == 2;
}

// Fills in where the matrices that node `id` gives come from.
bool FindSource(const Region& region, int id, WeightProduct& product) {
  const Node& node = region.nodes[id];
  product.nodes.push_back(id);
  if (const auto* op = node.As<Dequantize>()) {
    product.packed = *op;
    product.weights = node.operands;
    if (region.type(node.operands[0]).rank() == kCodeAxes) return true;
    id = node.operands[0].node;
  }
  const Node& gather = region.nodes[id];
  if (!ChoosesAlongFirstAxis(gather) ||
      region.type(gather.operands[0]).rank() !=
          1 + (product.packed ? kCodeAxes : 2))
    return false;
  product.gather = id;
  product.indices = gather.operands[1];
  if (!product.packed) product.weights = {{id}};
  for (Value& part : product.weights) {
    const Node& own = region.node(part);
    if (!ChoosesAlongFirstAxis(own) || own.operands[1] != product.indices ||
        own.As<Gather>()->wrap != gather.As<Gather>()->wrap ||
        region.type(own.operands[0]).shape[0] !=
            region.type(gather.operands[0]).shape[0])
      return false;
    product.nodes.push_back(part.node);
    part = own.operands[0];
  }
  return true;
}

// `operand` is a view of dense `matrices`. It must keep each of them whole.
bool FindChoices(View operand, const Shape& matrices, WeightProduct& product) {
  const Dim& height = matrices.end()[-2];
  const Dim& width = matrices.back();
  if (!height.is_constant() || !width.is_constant() || height == 0 ||
      width == 0 || operand.rank() == kMaxRank)
    return false;
  if (!product.weights_first)
    operand = operand.WithAxisLast(operand.rank() - 2);
  const auto runs = [](const View& view, int axis, const Dim& extent,
                       const Dim& stride) {
    return view.shape[axis] == extent &&
           (extent == 1 || view.strides[axis] == stride);
  };
  const int last = operand.rank() - 1;
  product.along_last = runs(operand, last, width, 1);
  if (!product.along_last && !runs(operand, last, height, width)) return false;
  const Dim& columns = product.along_last ? height : width;
  const std::optional<Dim> beside =
      DivideExactly(operand.shape[last - 1], columns);
  if (!beside) return false;
  Shape shape = operand.shape;
  shape[last - 1] = columns;
  shape.insert(shape.begin() + last - 1, *beside);
  const std::optional<View> split = operand.Reshaped(shape);
  if (!split || !runs(*split, last, columns, product.along_last ? width : 1))
    return false;
  for (int axis = 0; axis < last; ++axis) {
    const std::optional<Dim> stride =
        shape[axis] == 1 ? Dim(0)
                         : DivideExactly(split->strides[axis], height * width);
    if (!stride) return false;
    product.choices.shape.push_back(shape[axis]);
    product.choices.strides.push_back(*stride);
  }
  return true;
}

std::optional<WeightProduct> MatchSide(const Region& region, int matmul,
                                       int side) {
  const Node& node = region.nodes[matmul];
  WeightProduct product{.nodes = {matmul},
                        .weights_first = side == 0,
                        .rows = node.operands[1 - side]};
  std::vector<int> layout;
  Value source = node.operands[side];
  for (; region.node(source).IsLayout();
       source = region.node(source).operands[0]) {
    if (region.node(source).Is<Slice>() || layout.size() == kMaxLayoutOps)
      return std::nullopt;
    layout.insert(layout.begin(), source.node);
  }
  if (!FindSource(region, source.node, product)) return std::nullopt;
  const Shape& matrices = region.type(source).shape;
  std::optional<View> view =
      View{.shape = matrices, .strides = DenseStrides(matrices)};
  for (const int id : layout) {
    if (view) view = view->After(region.nodes[id]);
  }
  if (!view || node.types[0].rank() == kMaxRank ||
      !FindChoices(*view, matrices, product) ||
      (product.packed && !product.along_last))
    return std::nullopt;
  product.nodes.insert(product.nodes.end(), layout.begin(), layout.end());
  if (const Node& cast = region.node(product.rows);
      cast.Is<Cast>() && node.types[0].dtype == DType::kI32 &&
      region.type(cast.operands[0]).dtype == DType::kI8) {
    product.nodes.push_back(product.rows.node);
    product.rows = cast.operands[0];
  }
  std::ranges::sort(product.nodes);
  product.nodes.erase(std::ranges::unique(product.nodes).begin(),
                      product.nodes.end());
  if (std::ranges::binary_search(product.nodes, product.rows.node))
    return std::nullopt;
  return product;
}

}  // namespace

std::optional<WeightProduct> MatchWeightProduct(const Region& region,
                                                int matmul) {
  if (!region.nodes[matmul].Is<MatMul>()) return std::nullopt;
  std::optional<WeightProduct> product = MatchSide(region, matmul, 1);
  return product ? product : MatchSide(region, matmul, 0);
}

Value PackedWeightsOf(const Region& region, const Node& matmul) {
  const Node& right = region.node(matmul.operands[1]);
  const auto* turn = right.As<Transpose>();
  return turn != nullptr && turn->order == Extents{1, 0} &&
                 region.node(right.operands[0]).Is<Dequantize>()
             ? right.operands[0]
             : Value{};
}

bool MultipliesWeights(const Region& region, int node) {
  const std::optional<WeightProduct> product = MatchWeightProduct(region, node);
  return product && region.BehindLayout(product->weights[0]).Is<Constant>();
}

}  // namespace graft
