#include "graft/passes/decoder/token_axis.h"

#include <algorithm>

namespace graft {

Shape TokenAxis::Before(Shape shape) const {
  shape.insert(shape.begin(), tokens_);
  return shape;
}

// That of a token, which gains leading axes of extent 1.
Value TokenAxis::WithRank(Value x, size_t rank) {
  Shape shape = b_.type(x).shape;
  if (shape.empty()) return x;
  shape.insert(shape.begin() + 1, rank + 1 - shape.size(), 1);
  return b_.ReshapeTo(x, shape);
}

Value TokenAxis::Move(Value x, int64_t from, int64_t to) {
  return b_.status().ok() ? b_.MoveAxis(x, from, to) : Value{};
}

Value TokenAxis::Into(Value x, int64_t axis) {
  if (!b_.status().ok()) return {};
  Shape shape = b_.type(x).shape;
  shape.erase(shape.begin() + axis + 1);
  return Move(b_.ReshapeTo(x, shape), 0, axis);
}

Value TokenAxis::OutOf(Value x, int64_t axis) {
  if (!b_.status().ok()) return {};
  Shape shape = b_.type(x).shape;
  shape[axis] = 1;
  return b_.ReshapeTo(Move(x, axis, 0), Before(shape));
}

// Data that differs takes the token as one more index.
std::optional<Value> TokenAxis::ApplyGather(Node node,
                                            const std::vector<bool>& differ) {
  auto& op = std::get<Gather>(node.op);
  if (std::find(differ.begin() + 1, differ.end(), true) == differ.end()) {
    ++op.axis;
    return b_.Add(op, node.operands, node.name);
  }
  size_t rank = 0;
  for (size_t i = 1; i < differ.size(); ++i)
    rank = std::max(rank, b_.type(node.operands[i]).shape.size() - differ[i]);
  for (size_t i = 1; i < differ.size(); ++i) {
    if (differ[i]) node.operands[i] = WithRank(node.operands[i], rank);
  }
  if (differ[0]) {
    node.operands[0] = Move(node.operands[0], 0, op.axis);
    node.operands.insert(node.operands.begin() + 1,
                         WithRank(b_.Add(Iota{tokens_}), rank));
  }
  return Move(b_.Add(op, node.operands, node.name), op.axis, 0);
}

std::optional<Value> TokenAxis::Apply(Node node,
                                      const std::vector<bool>& differ) {
  if (node.Is<Gather>()) return ApplyGather(std::move(node), differ);
  const Shape shape = node.types[0].shape;
  const bool broadcasts =
      node.Is<Elementwise>() || node.Is<MatMul>() || node.Is<Broadcast>();
  for (size_t i = 0; i < differ.size(); ++i) {
    Value& operand = node.operands[i];
    if (broadcasts && differ[i]) operand = WithRank(operand, shape.size());
    if (!broadcasts && !differ[i])
      operand = b_.Add(Broadcast{Before(b_.type(operand).shape)}, {operand});
  }
  const bool known = std::visit(
      [&]<class T>(T& op) {
        if constexpr (requires { op.axis; }) {
          ++op.axis;
        } else if constexpr (requires { op.shape; }) {
          op.shape = Before(shape);
        } else if constexpr (std::is_same_v<T, Transpose>) {
          for (int64_t& axis : op.order) ++axis;
          op.order.insert(op.order.begin(), 0);
        } else {
          return broadcasts || node.Is<Cast>() || node.Is<Dequantize>() ||
                 node.Is<AllReduce>();
        }
        return true;
      },
      node.op);
  if (!known || node.types.size() != 1 || !node.regions.empty())
    return std::nullopt;
  return b_.Add(node.op, node.operands, node.name);
}

}  // namespace graft
