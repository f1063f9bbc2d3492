#include "graft/tests/support/attention_case.h"

#include "graft/ir/builder.h"
#include "graft/ir/support/text.h"
#include "graft/ir/text.h"

namespace graft::test {
namespace {

// Each order is its own inverse.
Extents StoredOrder(const AttentionCase& c, size_t operand) {
  if (operand < 3 && c.layout == AttentionCase::Layout::kTokensFirst)
    return {0, 2, 1, 3};
  if (operand == 1 && c.layout == AttentionCase::Layout::kKeysTransposed)
    return {0, 1, 3, 2};
  return {};
}

Tensor Permuted(const Tensor& tensor, const Extents& order) {
  if (order.empty()) return tensor;
  const reference::Array from = reference::Array::From(tensor);
  Extents shape;
  for (const int64_t axis : order) shape.push_back(from.shape[axis]);
  Tensor result(tensor.dtype(), shape);
  Extents i(4);
  for (int64_t flat = 0; flat < result.size(); ++flat, NextIndex(i, shape)) {
    result.SetDouble(
        flat, from.At({i[order[0]], i[order[1]], i[order[2]], i[order[3]]}));
  }
  return result;
}

void AddRandomSides(Random& random, AttentionCase& c, const Extents& scores) {
  const auto some_axes = [&] {
    Extents shape = scores;
    for (int64_t& extent : shape) extent = random.OneIn(3) ? 1 : extent;
    return shape;
  };
  if (random.OneIn(3))
    c.Add(AttentionInput::kBias,
          random.Values(random.OneIn(2) ? DType::kF32 : c.operands[0].dtype(),
                        some_axes()));
  if (random.OneIn(3))
    c.Add(AttentionInput::kMask, random.Values(DType::kBool, some_axes()));
  if (random.OneIn(4))
    c.Add(AttentionInput::kSinks, random.Values(DType::kF32, {scores[1]}));
  if (random.OneIn(5))
    c.Add(AttentionInput::kAlibi,
          random.Values(DType::kF32, {scores[1]}, 0.01));
  if (!random.OneIn(2)) return;
  Tensor lengths(random.Pick({DType::kI32, DType::kI64}),
                 random.OneIn(3) ? Extents{} : Extents{scores[0]});
  for (int64_t i = 0; i < lengths.size(); ++i)
    lengths.SetInt(i, random.OneIn(6) ? 0 : random.Int(0, scores[3]));
  c.Add(AttentionInput::kKeyLength, lengths);
  for (const int operand : {1, 2}) {
    Tensor& cache = c.operands[operand];
    const Extents& shape = cache.shape();
    for (int64_t i = 0; i < cache.size(); ++i) {
      const int64_t batch = i / (shape[1] * shape[2] * shape[3]);
      if (i / shape[3] % shape[2] >= lengths.GetInt(batch % lengths.size()))
        cache.SetDouble(i, kNan);
    }
  }
}

}  // namespace

Graph AttentionCase::ToGraph() const {
  Builder b;
  std::vector<Value> values;
  const TensorMap inputs = Inputs();
  for (size_t i = 0; i < operands.size(); ++i) {
    const std::string name = fmt::format("x{}", i);
    const Value stored = b.Input(name, inputs.at(name).type());
    values.push_back(StoredOrder(*this, i).empty()
                         ? stored
                         : b.Permute(stored, StoredOrder(*this, i)));
  }
  return Must(b.Finish({{"out", b.Add(op, values, "site")}}));
}

TensorMap AttentionCase::Inputs() const {
  TensorMap inputs;
  for (size_t i = 0; i < operands.size(); ++i)
    inputs[fmt::format("x{}", i)] =
        Permuted(operands[i], StoredOrder(*this, i));
  return inputs;
}

reference::Array AttentionCase::Expected() const {
  std::vector<reference::Array> arrays;
  arrays.reserve(operands.size());
  for (const Tensor& operand : operands)
    arrays.push_back(reference::Array::From(operand));
  return Must(reference::Attend(op, arrays));
}

std::string AttentionCase::ToString() const { return Print(ToGraph()); }

AttentionCase FlatCase(DType dtype, int64_t queries,
                       const std::vector<double>& values, int64_t width) {
  const Extents shape = {1, 1, std::ssize(values), width};
  Tensor value(dtype, shape);
  for (int64_t i = 0; i < value.size(); ++i)
    value.SetDouble(i, values[i / width]);
  return {{},
          {Tensor(dtype, {1, 1, queries, width}),
           Random(0).Values(dtype, shape), value}};
}

AttentionCase RandomCase(Random& random) {
  const DType dtype = random.Pick({DType::kF16, DType::kBF16, DType::kF32});
  const int64_t batch = random.Int(1, 3);
  const int64_t kv_heads = random.Int(1, 2);
  const int64_t heads = kv_heads * random.Pick({1, 2, 4, 7});
  const int64_t queries = random.Pick({1, 1, 1, 2, 5, 16, 17, 70});
  const int64_t keys = random.Int(1, queries > 5 || random.OneIn(3) ? 90 : 700);
  const int64_t width = random.OneIn(4)
                            ? random.Int(1, 256)
                            : random.Pick({32, 64, 80, 96, 112, 128, 256});
  const int64_t value_width = random.OneIn(4) ? random.Int(1, 256) : width;
  AttentionCase c;
  c.operands = {random.Values(dtype, {batch, heads, queries, width}),
                random.Values(dtype, {batch, kv_heads, keys, width}),
                random.Values(dtype, {batch, kv_heads, keys, value_width})};
  c.op.scale =
      random.Pick({1, 1, 2, -1}) / std::sqrt(static_cast<double>(width));
  c.op.softcap = random.OneIn(4) ? 1.5 : 0;
  c.op.mask_fill = random.OneIn(3) ? -2 : -kInfinity;
  c.op.causal = random.OneIn(2);
  c.op.window = random.OneIn(3) ? random.Int(1, keys) : 0;
  c.op.offset = random.OneIn(4) ? random.Int(-keys, 3) : 0;
  c.op.head_order = random.OneIn(4) ? HeadOrder::kTiled : HeadOrder::kGrouped;
  c.op.empty_row = static_cast<EmptyRow>(random.Int(0, 3));
  c.layout = static_cast<AttentionCase::Layout>(random.Pick({0, 0, 1, 1, 2}));
  AddRandomSides(random, c, {batch, heads, queries, keys});
  return c;
}

}  // namespace graft::test
