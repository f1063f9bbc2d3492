#include "graft/passes/recognition/key_list.h"

#include <algorithm>
#include <limits>

namespace graft {
namespace {

constexpr double kHidden = -std::numeric_limits<double>::infinity();

// The number that all its elements are.
std::optional<double> Uniform(const Region& body, Value x) {
  const auto* op = body.BehindLayout(x).As<Constant>();
  if (op == nullptr || op->value.size() == 0) return std::nullopt;
  for (int64_t i = 1; i < op->value.size(); ++i) {
    if (op->value.GetDouble(i) != op->value.GetDouble(0)) return std::nullopt;
  }
  return op->value.GetDouble(0);
}

// Whether each row of the result is the start of that row of the operand.
bool KeepsRows(const Region& body, const Node& node) {
  if (!node.IsLayout() || node.Is<Transpose>()) return false;
  const Shape& from = body.type(node.operands[0]).shape;
  const Shape& to = node.types[0].shape;
  if (const auto* op = node.As<Slice>())
    return op->axis == std::ssize(to) - 1 && op->start == 0 && op->step == 1;
  return !from.empty() && from.back() == to.back() &&
         ElementCount(from) == ElementCount(to);
}

// The scatter that puts `shown` into a table of `hidden` to make `x`, or null.
const Node* FindMarks(const Region& body, Value x, double shown, double hidden,
                      std::vector<int>& passed) {
  for (;; x = body.node(x).operands[0]) {
    const Node& node = body.node(x);
    passed.push_back(x.node);
    if (node.Is(Fn::kNot)) {
      std::swap(shown, hidden);
    } else if (const auto* op = node.As<Scatter>()) {
      return op->kind == ScatterKind::kReplace &&
                     op->axis == node.types[0].rank() - 1 &&
                     Uniform(body, node.operands[0]) == hidden &&
                     Uniform(body, node.operands[2]) == shown
                 ? &node
                 : nullptr;
    } else if (!KeepsRows(body, node)) {
      return nullptr;
    }
  }
}

// From indices [rows, n] of a scatter into `width` places. Those that repeat an
// earlier one become -1.
Value DistinctEntries(Builder& b, Value indices, const Dim& width) {
  const Shape shape = b.type(indices).shape;
  const Value place = b.CastTo(b.Add(Iota{shape[1]}), DType::kI32);
  const Value first = b.Add(
      Scatter{1, ScatterKind::kMin},
      {b.Add(Broadcast{{shape[0], width}}, {b.Scalar(DType::kI32, INT32_MAX)}),
       indices, b.Add(Broadcast{shape}, {place})});
  indices = b.CastTo(indices, DType::kI64);
  const Value owner = b.Add(
      Gather{0, true},
      {first, b.ReshapeTo(b.Add(Iota{shape[0]}), {shape[0], 1}), indices});
  const Value entry = b.Apply(
      Fn::kSelect, {b.Apply(Fn::kLt, indices, 0),
                    b.Apply(Fn::kAdd, {indices, b.Add(Size{width})}), indices});
  return b.Apply(Fn::kSelect, {b.Apply(Fn::kEq, {owner, place}), entry,
                               b.Scalar(DType::kI64, -1)});
}

}  // namespace

std::optional<Site> FindKeyListSite(const Region& body,
                                    const std::vector<std::vector<int>>& users,
                                    int id) {
  const Node& node = body.nodes[id];
  Attention op = *node.As<Attention>();
  const Value* mask = op.Find(AttentionInput::kMask, node.operands);
  const Value* marks =
      mask != nullptr ? mask : op.Find(AttentionInput::kBias, node.operands);
  const bool has_sinks =
      op.Find(AttentionInput::kSinks, node.operands) != nullptr;
  if (marks == nullptr || op.inputs.size() != (has_sinks ? 2 : 1) ||
      op.mask_fill != kHidden || !op.program.empty() || op.window > 0 ||
      op.averages_empty_rows())
    return std::nullopt;
  std::vector<int> passed;
  const Node* scatter = mask != nullptr
                            ? FindMarks(body, *marks, 1, 0, passed)
                            : FindMarks(body, *marks, 0, kHidden, passed);
  const Shape& output = node.types[0].shape;
  const Shape& keys = body.type(node.operands[1]).shape;
  Shape shape = body.type(*marks).shape;
  if (scatter == nullptr || shape[3] != keys[2] ||
      (shape[1] != 1 && shape[1] != keys[1]))
    return std::nullopt;
  ArmBuilder b(body);
  shape[3] = body.type(scatter->operands[1]).shape.back();
  Value list = b.ReshapeTo(
      DistinctEntries(b,
                      b.ReshapeTo(b.Capture(scatter->operands[1]),
                                  {shape[0] * shape[1] * shape[2], shape[3]}),
                      scatter->types[0].shape.back()),
      shape);
  if (std::exchange(op.causal, false)) {
    const Value positions =
        b.Apply(Fn::kAdd, {b.ReshapeTo(b.Add(Iota{output[2]}), {output[2], 1}),
                           b.Add(Size{keys[2] - output[2] + op.offset})});
    list = b.Apply(Fn::kSelect, {b.Apply(Fn::kLe, {list, positions}), list,
                                 b.Scalar(DType::kI64, -1)});
  }
  op.offset = 0;
  std::vector<Value> operands;
  operands.reserve(node.operands.size());
  for (const Value& operand : node.operands) {
    operands.push_back(
        &operand != marks
            ? b.Capture(operand)
            : b.Add(Broadcast{{output[0], shape[1], output[2], shape[3]}},
                    {list}));
  }
  op.inputs[marks - node.operands.data() - 3] = AttentionInput::kKeyList;
  const std::vector<Value> results = b.AddNode({op, operands, node.name});
  absl::StatusOr<Site> site =
      MakeSite(body, users, body.ResultsOf(id), passed, b, results);
  return site.ok() ? std::optional(*std::move(site)) : std::nullopt;
}

}  // namespace graft
