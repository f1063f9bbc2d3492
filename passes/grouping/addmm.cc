// Finds the bias and the residual that a library's product can add itself.
#include "graft/passes/grouping/draft.h"

namespace graft::grouping {
namespace {

// An addmm would have to copy such a view.
bool IsStrided(const Node& node) {
  return node.IsLayout() && !node.Is<Reshape>();
}

bool CanTakeAddends(const Region& body, int id, const GroupRules& rules) {
  const Node& node = body.nodes[id];
  if (!MultipliesWeights(body, node)) return false;
  const Type& weights = body.type(node.operands[1]);
  return IsStreamable(weights) && weights.shape[1].offset() > 0 &&
         weights.shape[1].offset() * SizeOf(weights.dtype) % kPieceBytes == 0 &&
         !IsStrided(body.node(node.operands[0])) &&
         !IsProjection(body, id, rules);
}

}  // namespace

std::vector<int> MatchAddmm(const Region& body,
                            const std::vector<std::vector<int>>& users,
                            int first, const GroupRules& rules) {
  if (!CanTakeAddends(body, first, rules)) return {};
  const Dim& columns = body.nodes[first].types[0].shape.back();
  std::vector<int> nodes = {first};
  size_t kept = 0;
  std::set<bool> added;  // Whether each addend is a bias.
  while (users[nodes.back()].size() == 1 &&
         users[nodes.back()][0] != kReturned) {
    const Value sum{nodes.back()};
    const Node& next = body.nodes[nodes.emplace_back(users[sum.node][0])];
    if (next.Is<Reshape>() && next.types[0].rank() > 0 &&
        next.types[0].shape.back() == columns)
      continue;
    if (!next.Is(Fn::kAdd) || next.types[0] != body.type(sum)) break;
    const Value addend = next.operands[next.operands[0] == sum ? 1 : 0];
    const bool is_bias = IsBias(body.type(addend), columns);
    if (addend == sum || IsStrided(body.node(addend)) ||
        (!is_bias && body.type(addend) != body.type(sum)) ||
        !added.insert(is_bias).second)
      break;
    kept = nodes.size();
  }
  nodes.resize(kept);
  return nodes;
}

}  // namespace graft::grouping
