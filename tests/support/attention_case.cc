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

// The rest of the cache is NaN.
void AddRandomLengths(Random& random, AttentionCase& c, const Extents& scores) {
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
  if (random.OneIn(2)) AddRandomLengths(random, c, scores);
}

// A mask from index arithmetic, which hides whole tiles; then perhaps a term
// from a table, and a factor for each key.
void AddRandomProgram(Random& random, AttentionCase& c, const Extents& scores) {
  using enum TermKind;
  const DType index = random.Pick({DType::kI32, DType::kI64});
  ScoreProgram& terms = c.op.program;
  const auto add = [&](ScoreTerm term) {
    terms.push_back(std::move(term));
    return std::ssize(terms) - 1;
  };
  const auto number = [&](DType type, auto value) {
    return add(
        {.kind = kConstant, .type = type, .value = static_cast<double>(value)});
  };
  const auto apply = [&](Fn fn, const std::vector<int64_t>& of) {
    return add({kApply, IsComparison(fn) ? DType::kBool : terms[of.back()].type,
                fn, of});
  };
  const auto side = [&](Tensor tensor, DType type, std::vector<int64_t> of) {
    const int64_t place = std::ssize(c.op.Sides(c.operands));
    c.Add(AttentionInput::kSide, std::move(tensor));
    return add(
        {.kind = kSide, .type = type, .of = std::move(of), .side = place});
  };
  int64_t score = add({kScore});
  const int64_t key = add({kKey, index});
  const int64_t row = add({random.Pick({kPosition, kPosition, kQuery}), index});
  const int64_t ahead = apply(Fn::kSub, {key, row});
  const int64_t size = number(index, random.Int(1, scores[3]));
  if (random.OneIn(2)) {
    const int64_t zero = number(index, 0);
    const int64_t entry =
        side(random.Values(DType::kF16, {1, scores[1], 1, 9}), DType::kF32,
             {zero, add({kHead, index}), zero, apply(Fn::kNeg, {ahead})});
    score = apply(Fn::kAdd, {score, entry});
  }
  if (random.OneIn(2))
    score = apply(
        Fn::kMul,
        {score,
         apply(Fn::kTanh,
               {side(random.Values(DType::kF32, {scores[0], 1, 1, scores[3]}),
                     DType::kF32, {})})});
  const std::array<std::function<int64_t()>, 4> masks = {
      [&] {
        return apply(Fn::kEq, {apply(Fn::kDiv, {key, size}),
                               apply(Fn::kDiv, {row, size})});
      },
      [&] { return apply(Fn::kLt, {apply(Fn::kAbs, {ahead}), size}); },
      [&] {
        return apply(
            Fn::kOr,
            {apply(Fn::kLe, {key, row}),
             apply(Fn::kLt,
                   {key, side(random.Values(DType::kI32, {scores[0], 1, 1, 1}),
                              index, {})})});
      },
      [&] {
        return apply(Fn::kNe,
                     {apply(Fn::kRem, {ahead, size}), add({kBatch, index})});
      }};
  apply(Fn::kSelect,
        {masks[random.Int(0, 3)](), score, number(DType::kF32, -kInfinity)});
}

AttentionCase RandomOperands(Random& random, const Extents& scores,
                             int64_t kv_heads) {
  const DType dtype = random.Pick({DType::kF16, DType::kBF16, DType::kF32});
  const int64_t width = random.OneIn(4)
                            ? random.Int(1, 256)
                            : random.Pick({32, 64, 80, 96, 112, 128, 256});
  const int64_t value_width = random.OneIn(4) ? random.Int(1, 256) : width;
  return {{.scale = 1 / std::sqrt(static_cast<double>(width)),
           .causal = random.OneIn(2)},
          {random.Values(dtype, {scores[0], scores[1], scores[2], width}),
           random.Values(dtype, {scores[0], kv_heads, scores[3], width}),
           random.Values(dtype, {scores[0], kv_heads, scores[3], value_width})},
          static_cast<AttentionCase::Layout>(random.Pick({0, 0, 0, 1, 1, 2}))};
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
  const int64_t kv_heads = random.Int(1, 2);
  const int64_t queries = random.Pick({1, 1, 1, 2, 5, 16, 17, 70});
  const int64_t keys = random.Int(1, queries > 5 || random.OneIn(3) ? 90 : 700);
  const Extents scores = {random.Int(1, 3),
                          kv_heads * random.Pick({1, 2, 4, 7}), queries, keys};
  AttentionCase c = RandomOperands(random, scores, kv_heads);
  c.op.scale *= random.Pick({1, 1, 2, -1});
  c.op.softcap = random.OneIn(4) ? 1.5 : 0;
  c.op.mask_fill = random.OneIn(3) ? -2 : -kInfinity;
  c.op.window = random.OneIn(3) ? random.Int(1, keys) : 0;
  c.op.kept_prefix = random.OneIn(2) ? random.Int(1, 40) : 0;
  c.op.offset = random.OneIn(4) ? random.Int(-keys, 3) : 0;
  c.op.head_order = random.OneIn(4) ? HeadOrder::kTiled : HeadOrder::kGrouped;
  c.op.empty_row = static_cast<EmptyRow>(random.Int(0, 3));
  AddRandomSides(random, c, scores);
  if (random.OneIn(4)) AddRandomProgram(random, c, scores);
  return c;
}

AttentionCase RandomWideCase(Random& random) {
  const DType dtype =
      random.Pick({DType::kF16, DType::kBF16, DType::kBF16, DType::kF32});
  const bool latent = random.OneIn(2);
  const bool listed = random.OneIn(3);
  const int64_t channels = latent || random.OneIn(2)
                               ? random.Pick({512, 512, 256, 272, 32})
                               : random.Int(listed ? 1 : 257, 512);
  const int64_t own = latent ? random.Pick({64, 64, 0, 24})
                             : random.Pick<int64_t>({channels, 576, 72});
  const int64_t width = latent ? channels + own : own;
  const int64_t kv_heads = random.Pick({1, 1, 2});
  const int64_t group = random.Pick({1, 8, 16, 20, 128});
  const Extents scores = {random.Int(1, 2), kv_heads * group,
                          random.Pick({1, 1, 2, group < 16 ? 70 : 3}),
                          random.Int(1, group > 20 ? 200 : 500)};
  AttentionCase c{
      {.scale = 2 / std::sqrt(static_cast<double>(width)),
       .causal = !listed && random.OneIn(2),
       .head_order = random.OneIn(4) ? HeadOrder::kTiled : HeadOrder::kGrouped,
       .empty_row = static_cast<EmptyRow>(random.Int(0, listed ? 1 : 3)),
       .latent = latent},
      {random.Values(dtype, {scores[0], scores[1], scores[2], width}),
       random.Values(dtype, {scores[0], kv_heads, scores[3], own}),
       random.Values(dtype, {scores[0], kv_heads, scores[3], channels})},
      static_cast<AttentionCase::Layout>(random.Pick({0, 0, 0, 1}))};
  if (!listed) {
    if (random.OneIn(2)) AddRandomSides(random, c, scores);
    return c;
  }
  Tensor list(random.Pick({DType::kI32, DType::kI64}),
              {scores[0], random.OneIn(2) ? 1 : kv_heads, scores[2],
               random.Pick({1, 31, 64, 200})});
  for (int64_t i = 0; i < list.size(); ++i)
    list.SetInt(i, random.OneIn(5) ? -1 : random.Int(-2, scores[3] + 1));
  c.Add(AttentionInput::kKeyList, list);
  if (random.OneIn(3)) AddRandomLengths(random, c, scores);
  return c;
}

AttentionCase RandomProgramOnOneCache(Random& random) {
  const Extents scores = {1, random.Int(24, 40), random.Pick({1, 1, 3}),
                          random.Int(4000, 9000)};
  AttentionCase c = RandomOperands(random, scores, 1);
  c.op.empty_row = static_cast<EmptyRow>(random.Int(0, 3));
  AddRandomProgram(random, c, scores);
  return c;
}

AttentionCase RandomPrompt(Random& random) {
  const int64_t queries = random.Int(100, 450);
  const int64_t keys = random.OneIn(2) ? queries : random.Int(100, 900);
  const Extents scores = {random.Int(1, 2), random.Int(1, 3), queries, keys};
  AttentionCase c = RandomOperands(random, scores, 1);
  switch (random.Int(0, 5)) {
    case 0:
      c.op.window = random.Int(1, keys);
      c.op.kept_prefix = random.Pick({0, 3, 140});
      break;
    case 1: {
      // Padding on the left, which under a causal mask leaves rows empty.
      Tensor kept(DType::kBool, {scores[0], 1, 1, keys});
      for (int64_t i = random.Int(0, keys); i < kept.size(); ++i)
        kept.SetInt(i, 1);
      c.Add(AttentionInput::kMask, kept);
      c.op.empty_row = EmptyRow::kMean;
      break;
    }
    case 2:
      AddRandomSides(random, c, scores);
      break;
    case 3:
      AddRandomProgram(random, c, scores);
      break;
    default:
      break;
  }
  return c;
}

}  // namespace graft::test
