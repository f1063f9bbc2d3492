#include "graft/passes/sharding/sums.h"

#include <algorithm>

namespace graft::sharding {
namespace {

// Whether the op of the ranks' terms is a term of the op of their sum. `terms`
// says which operands are such.
bool IsLinear(const Region& body, const Node& node,
              const std::vector<bool>& terms) {
  const int64_t count = std::ranges::count(terms, true);
  if (count == 0 || !IsArithmeticFloat(node.types[0].dtype)) return false;
  if (node.Is(Fn::kAdd)) return count == 2;
  if (const auto* op = node.As<Cast>())
    return !op->checked && IsFloat(body.type(node.operands[0]).dtype);
  if (const auto* op = node.As<Reduce>()) return op->kind == Reduction::kSum;
  return count == 1 && (node.Is(Fn::kMul) || node.Is<MatMul>() ||
                        node.Is<Reshape>() || node.Is<Transpose>());
}

bool Shrinks(const Region& body, const Node& node) {
  return node.Is(Fn::kAdd) || node.Is<Reduce>() || node.Is<MatMul>() ||
         SizeOf(node.types[0].dtype) <
             SizeOf(body.type(node.operands[0]).dtype);
}

}  // namespace

std::set<int> PlaceSums(const Region& body, const ShardPlan& plan) {
  const std::vector<std::vector<int>> users = FindUsers(body);
  const auto has_one_user = [&](int id) {
    return users[id].size() == 1 && users[id][0] != kReturned;
  };
  std::set<int> terms;
  for (int id = 0; id < std::ssize(body.nodes); ++id) {
    if (const auto choice = plan.choices.find(id);
        choice != plan.choices.end()) {
      if (choice->second.sums()) terms.insert(id);
      continue;
    }
    const Node& node = body.nodes[id];
    const std::optional<Share>& share = plan.shares[id];
    if (!share || node.types.size() != 1 || !share->results[0].empty())
      continue;
    std::vector<bool> given;
    given.reserve(node.operands.size());
    for (const Value operand : node.operands)
      given.push_back(terms.contains(operand.node) &&
                      has_one_user(operand.node));
    if (IsLinear(body, node, given)) terms.insert(id);
  }
  std::set<int> sums;
  std::set<int> waited_for;
  for (auto at = terms.rbegin(); at != terms.rend(); ++at) {
    const bool first = plan.choices.contains(*at);
    const bool later = has_one_user(*at) && waited_for.contains(users[*at][0]);
    if (!first && !later && !Shrinks(body, body.nodes[*at])) continue;
    if (!first) waited_for.insert(*at);
    if (!later) sums.insert(*at);
  }
  return sums;
}

}  // namespace graft::sharding
