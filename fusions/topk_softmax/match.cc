// A softmax and the positions of its greatest elements, as a router of experts
// has them. Each op alone is too small to pay for a launch.
#include "graft/passes/grouping/matchers.h"

namespace graft::fusions::topk_softmax {

std::vector<int> Match(const Region& body, const std::vector<std::vector<int>>&,
                       int last) {
  const Node& top = body.nodes[last];
  if (!top.Is<TopK>()) return {};
  std::vector<int> nodes = {top.operands[0].node, last};
  if (const Node& cast = body.nodes[nodes[0]]; cast.Is<Cast>())
    nodes.insert(nodes.begin(), cast.operands[0].node);
  const auto* softmax = body.nodes[nodes[0]].As<Softmax>();
  const Type& type = body.type(top.operands[0]);
  const Dim& length = type.shape.back();
  const Dim& count = top.As<TopK>()->count;
  const auto is_float = [&](int id) {
    const DType dtype = body.nodes[id].types[0].dtype;
    return IsHalf(dtype) || dtype == DType::kF32;
  };
  if (softmax == nullptr || softmax->axis != type.rank() - 1 ||
      top.As<TopK>()->axis != softmax->axis || !length.is_constant() ||
      length.offset() > kMaxWarpRow || !count.is_constant() ||
      !Range{1, length.offset()}.Contains(count.offset()) ||
      !std::all_of(nodes.begin(), nodes.end() - 1, is_float))
    return {};
  return nodes;
}

}  // namespace graft::fusions::topk_softmax
