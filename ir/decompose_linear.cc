#include "graft/ir/decompose.h"

namespace graft {
namespace {

Value FeatureMap(Builder& b, Value x) {
  return b.Apply(Fn::kSelect, {b.Apply(Fn::kGt, x, 0), b.Apply(Fn::kAdd, x, 1),
                               b.Apply(Fn::kExp, {x})});
}

// Whether each query sees each key, as [queries, keys].
Value CausalMask(Builder& b, const Dim& queries, const Dim& keys) {
  const Value position =
      b.Apply(Fn::kAdd, {b.ReshapeTo(b.Add(Iota{queries}), {queries, 1}),
                         b.Add(Size{keys - queries})});
  return b.Apply(Fn::kLe, {b.Add(Iota{keys}), position});
}

std::vector<Value> DecomposeRecurrence(Builder& b, const LinearAttention& op,
                                       std::span<const Value> operands) {
  const Type value = b.type(operands[2]);
  const Shape& v = value.shape;
  const Shape keys = {v[0], v[1], v[2], b.type(operands[0]).shape[3]};
  const DType dtype = AtLeastF32(value.dtype);
  const auto wide = [&](size_t i) { return b.CastTo(operands[i], dtype); };
  const auto gate = [&](size_t i) {
    Shape shape = b.type(operands[i]).shape;
    shape.resize(4, 1);
    return b.ReshapeTo(wide(i), shape);
  };
  const auto filled = [&](const Shape& shape, double x) {
    return b.Add(Broadcast{shape}, {b.Scalar(dtype, x)});
  };
  const Value q = ForEachHead(b, op.head_order, wide(0), v[1]);
  const Value k = ForEachHead(b, op.head_order, wide(1), v[1]);
  const bool carried = operands.size() > op.state_operand();
  const Value state = carried ? wide(op.state_operand())
                              : filled({v[0], v[1], keys[3], v[3]}, 0);
  const Value decay =
      op.has_decay()
          ? b.Add(Broadcast{keys},
                  {b.Apply(Fn::kExp, {gate(LinearAttention::kDecayOperand)})})
          : filled(keys, 1);
  Value erase = filled(keys, 0);
  Value written = wide(2);
  if (op.has_beta()) {
    const Value beta = gate(op.beta_operand());
    erase = b.Apply(Fn::kMul, {k, beta});
    written = b.Apply(Fn::kMul, {written, beta});
  }
  std::vector<Value> results =
      b.AddNode({Recurrence{}, {state, decay, erase, k, written, q}});
  results.resize(2);
  results[0] = b.CastTo(b.Apply(Fn::kMul, results[0], op.scale), value.dtype);
  results[1] = b.CastTo(results[1], DType::kF32);
  results.resize(carried ? 2 : 1);
  return results;
}

// The normaliser rides along as one more channel of the values, all ones.
std::vector<Value> DecomposeNormalised(Builder& b, const LinearAttention& op,
                                       std::span<const Value> operands) {
  const Type query = b.type(operands[0]);
  const Shape v = b.type(operands[2]).shape;
  const DType dtype = query.dtype == DType::kF64 ? DType::kF64 : DType::kF32;
  const auto wide = [&](size_t i) { return b.CastTo(operands[i], dtype); };
  const auto add = [&](Value sum, Value term) {
    return sum.valid() ? b.Apply(Fn::kAdd, {sum, term}) : term;
  };
  const auto channels = [&](Value x, const Dim& start, const Dim& length) {
    return b.Add(Slice{3, start, length}, {x});
  };
  const Value q = FeatureMap(b, wide(0));
  const Value k = b.Permute(FeatureMap(b, wide(1)), {0, 1, 3, 2});
  const Value values = b.Add(
      Concat{3},
      {wide(2), b.Add(Broadcast{{v[0], v[1], v[2], 1}}, {b.Scalar(dtype, 1)})});
  const Shape features = {v[0], v[1], query.shape[3]};
  Value earlier;
  if (operands.size() > 3) {
    earlier =
        b.Add(Concat{3},
              {wide(3), b.ReshapeTo(wide(4), {v[0], v[1], query.shape[3], 1})});
  }
  const Value all = add(earlier, b.Add(MatMul{}, {k, values}));
  Value sums;
  if (const Value seen = op.causal ? earlier : all; seen.valid())
    sums = PerHeadProduct(b, op.head_order, q, seen);
  if (op.causal) {
    const Value weights =
        b.Apply(Fn::kSelect,
                {CausalMask(b, query.shape[2], v[2]),
                 PerHeadProduct(b, op.head_order, q, k), b.Scalar(dtype, 0)});
    sums = add(sums, PerHeadProduct(b, op.head_order, weights, values));
  }
  const Value total = b.Apply(Fn::kAdd, channels(sums, v[3], 1), op.epsilon);
  const Value output =
      b.CastTo(b.Apply(Fn::kSelect,
                       {b.Apply(Fn::kEq, total, 0), b.Scalar(dtype, 0),
                        b.Apply(Fn::kDiv, {channels(sums, 0, v[3]), total})}),
               query.dtype);
  if (!earlier.valid()) return {output};
  const Value state = b.CastTo(all, DType::kF32);
  return {output, channels(state, 0, v[3]),
          b.ReshapeTo(channels(state, v[3], 1), features)};
}

}  // namespace

std::vector<Value> DecomposeLinear(Builder& builder, const LinearAttention& op,
                                   std::span<const Value> operands) {
  return op.is_recurrence() ? DecomposeRecurrence(builder, op, operands)
                            : DecomposeNormalised(builder, op, operands);
}

}  // namespace graft
