#include "graft/passes/recognition/distances.h"

#include <algorithm>

#include "graft/ir/weight_product.h"

namespace graft::recognition {
namespace {

// A product with weights this near after the scores may mix their heads. Any
// other starts a new layer.
constexpr int kMixesHeads = 6;

}  // namespace

Distances::Distances(const Region& region) {
  const size_t count = region.nodes.size();
  since_product.assign(count, kMaxNodes);
  until_product.assign(count, kMaxNodes);
  constant.assign(count, false);
  for (size_t id = 0; id < count; ++id) {
    const Node& node = region.nodes[id];
    size_t computed = 0;
    for (const Value operand : node.operands) {
      since_product[id] =
          std::min(since_product[id], since_product[operand.node] + 1);
      computed += constant[operand.node] ? 0 : 1;
    }
    constant[id] = computed == 0 && !node.Is<Parameter>();
    if (node.Is<MatMul>()) {
      int& since = since_product[id];
      since = computed == 2 && !MultipliesWeights(region, static_cast<int>(id))
                  ? 0
              : since <= kMixesHeads ? kMixesHeads
                                     : kMaxNodes;
      until_product[id] = 0;
    }
  }
  for (size_t id = count; id-- > 0;) {
    for (const Value operand : region.nodes[id].operands) {
      until_product[operand.node] =
          std::min(until_product[operand.node], until_product[id] + 1);
    }
  }
}

}  // namespace graft::recognition
