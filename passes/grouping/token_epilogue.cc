// Follows a recurrence's output through the ops that keep each head to itself.
#include <algorithm>
#include <set>

#include "graft/passes/grouping/draft.h"

namespace graft::grouping {
namespace {

bool KeepsOrder(const Region& body, const Node& node) {
  const auto* op = node.As<Transpose>();
  if (op == nullptr) return node.Is<Reshape>();
  std::vector<int64_t> moved = op->order;
  std::erase_if(moved, [&](int64_t axis) {
    return body.type(node.operands[0]).shape[axis] == 1;
  });
  return std::ranges::is_sorted(moved);
}

Dim LastExtent(const Shape& shape) { return shape.empty() ? 1 : shape.back(); }

// Whether the node takes `operand` at its own place, or from its own row. Both
// have an element for each of the output's, or one for each head.
bool StaysInHead(const Region& body, const Node& node, Value operand,
                 const Shape& output) {
  const Shape& from = body.type(operand).shape;
  const Shape& to = node.types[0].shape;
  const auto has_rows = [&](const Shape& shape) {
    return LastExtent(shape) == output.back() &&
           ElementCount(shape) == ElementCount(output);
  };
  if (const auto* op = node.As<Reduce>())
    return IsRowReduction(body, node) && op->axis == std::ssize(from) - 1 &&
           has_rows(from);
  if (!node.Is<Elementwise>() && !node.Is<Cast>() && !node.Is<Broadcast>())
    return KeepsOrder(body, node);
  return ElementCount(from) == ElementCount(to) ||
         (LastExtent(from) == 1 && has_rows(to) &&
          ElementCount(from) * output.back() == ElementCount(to));
}

}  // namespace

int EndOfTokenEpilogue(const Region& body,
                       const std::vector<std::vector<int>>& users, int token) {
  const Shape& output = body.nodes[token].types[0].shape;
  std::set<Value> of_output = {{token}};
  std::set<Value> of_state = {{token, 1}};
  // The nodes that have yet to be seen, and read what has been.
  std::set<int> readers(users[token].begin(), users[token].end());
  int end = token;
  // Reads of the output's values that are still to come.
  auto open = std::ranges::count(body.results, Value{token});
  for (const int id : readers) {
    if (id != kReturned)
      open += std::ranges::count(body.nodes[id].operands, Value{token});
  }
  while (open > 0 && std::ssize(of_output) < kMaxMembers) {
    readers.erase(kReturned);
    if (readers.empty()) break;
    const int id = readers.extract(readers.begin()).value();
    const Node& node = body.nodes[id];
    readers.insert(users[id].begin(), users[id].end());
    const bool reads_state = std::ranges::any_of(
        node.operands, [&](Value x) { return of_state.contains(x); });
    for (const Value operand : node.operands) {
      if (!of_output.contains(operand)) continue;
      if (reads_state || !StaysInHead(body, node, operand, output)) return end;
      --open;
    }
    if (reads_state) {
      for (const Value result : body.ResultsOf(id)) of_state.insert(result);
      continue;
    }
    const Shape& shape = node.types[0].shape;
    if (open == 0 && !node.IsLayout() && LastExtent(shape) == output.back() &&
        ElementCount(shape) == ElementCount(output))
      end = id;
    of_output.insert({id});
    open += std::ssize(users[id]);
  }
  return end;
}

}  // namespace graft::grouping
