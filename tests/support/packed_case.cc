#include "graft/tests/support/packed_case.h"

#include "graft/ir/builder.h"
#include "graft/ir/support/arithmetic.h"

namespace graft::test {
namespace {

using enum Codebook;

constexpr std::array<std::pair<Codebook, int>, kCodeFormats> kFormats = {
    {{kInteger, 4},
     {kInteger, 8},
     {kE4M3, 8},
     {kIq4, 4},
     {kInteger, 6},
     {kE2M1, 4},
     {kInteger, 2},
     {kInteger, 3},
     {kInteger, 5}}};

Tensor RandomBytes(Random& random, Extents shape, int most) {
  Tensor bytes(DType::kU8, std::move(shape));
  for (int64_t i = 0; i < bytes.size(); ++i)
    bytes.SetInt(i, random.Int(0, most));
  return bytes;
}

Dequantize RandomOp(Random& random, Codebook codebook, int bits) {
  using enum GroupInput;
  Dequantize op{codebook, random.Int(1, 100), random.Int(1, 300),
                random.Pick<int64_t>({16, 32, 32, 96, 160, 320})};
  op.inputs = {kScales};
  if (random.OneIn(3)) op.inputs.push_back(kMinima);
  if (random.OneIn(3)) {
    op.outer_group = 2 * op.group;
    if (op.inputs.size() > 1) op.inputs.push_back(kOuterMinima);
    op.inputs.push_back(kOuterScales);
  }
  if (codebook == kInteger && random.OneIn(2)) {
    op.inputs.push_back(kZeros);
  } else if (codebook == kInteger) {
    op.zero = 1 << (bits - 1);
  }
  op.narrows = random.OneIn(2);
  return op;
}

// With a first axis of the extents in `leading`, if any.
std::vector<Tensor> RandomOperands(Random& random, const Dequantize& op,
                                   int bits, const Extents& leading,
                                   Random& types, double scale = 0.25) {
  const auto shape = [&](Extents own) {
    own.insert(own.begin(), CeilDiv(op.rows, kPanelRows));
    own.insert(own.begin(), leading.begin(), leading.end());
    return own;
  };
  Tensor codes = RandomBytes(
      random,
      shape({CeilDiv(op.depth, kChunkCodes), bits, kPanelRows, kStepCodes}),
      255);
  for (int64_t i = 0; op.codebook == kE4M3 && i < codes.size(); ++i) {
    if (codes.GetInt(i) % 128 == 127) codes.SetInt(i, 0);  // It is NaN.
  }
  std::vector<Tensor> operands = {codes};
  for (const GroupInput input : op.inputs) {
    const Extents own =
        shape({CeilDiv(op.depth, op.SpanOf(input)), kPanelRows});
    const DType dtype = types.Pick({DType::kF32, DType::kF16, DType::kBF16});
    const bool scales =
        input == GroupInput::kScales || input == GroupInput::kMinima;
    operands.push_back(input == GroupInput::kZeros && types.OneIn(2)
                           ? RandomBytes(random, own, (1 << bits) - 1)
                           : random.Values(dtype, own, scales ? scale : 0.25));
  }
  return operands;
}

template <class Adjust>
PackedCase MakeCase(int number, Adjust adjust) {
  Random random(number);
  const auto [codebook, bits] = kFormats[number % kCodeFormats];
  const DType drawn = random.OneIn(4) ? DType::kBF16 : DType::kF32;
  const int64_t experts = random.OneIn(3) ? random.Int(1, 4) : 0;
  Dequantize op = RandomOp(random, codebook, bits);
  op.to = drawn;
  adjust(op);
  const DType dtype = op.to;
  Builder b;
  const Dim n = Dim::Symbol("n");
  const Value x = b.Input("x", {dtype, {n, 1, 1, op.depth}});
  const Value indices =
      experts > 0 ? b.Input("i", {DType::kI64, {n, 2}}) : Value{};
  std::vector<Value> parts;
  for (const Tensor& part : RandomOperands(
           random, op, bits, Extents(experts > 0 ? 1 : 0, experts), random)) {
    const Value all = b.Add(Constant{part});
    parts.push_back(experts > 0 ? b.Add(Gather{}, {all, indices}) : all);
  }
  const Value weights = b.Permute(
      b.Add(op, parts), experts > 0 ? Extents{0, 1, 3, 2} : Extents{1, 0});
  return {Must(b.Finish({{"y", b.Add(MatMul{}, {x, weights})}})), dtype,
          experts, op.narrows};
}

}  // namespace

PackedCase PackedCase::Make(int number) {
  return MakeCase(number, [](Dequantize&) {});
}

PackedCase PackedCase::Make(int number, DType dtype, int64_t columns,
                            int64_t depth) {
  return MakeCase(number, [&](Dequantize& op) {
    op.to = dtype;
    op.rows = columns;
    op.depth = depth;
  });
}

Value PackedMatrix(Builder& b, int number, DType dtype, int64_t depth,
                   int64_t columns, Random& random) {
  Random format(number);
  const auto [codebook, bits] = kFormats[number % kCodeFormats];
  Dequantize op = RandomOp(format, codebook, bits);
  op.rows = columns;
  op.depth = depth;
  op.to = dtype;
  op.narrows = false;
  if (number >= kLongGroups) {
    op.group = 128;
    op.outer_group = 256;
  }
  const double largest = std::abs(ValueOfCode(codebook, (1 << bits) - 2));
  std::vector<Value> parts;
  for (const Tensor& part : RandomOperands(random, op, bits, {}, format,
                                           3 / largest / std::sqrt(depth)))
    parts.push_back(b.Add(Constant{part}));
  return b.Permute(b.Add(op, parts), {1, 0});
}

TensorMap PackedCase::Inputs(int64_t rows, Random& random) const {
  TensorMap inputs = random.InputsFor(graph, {{"n", rows}});
  Tensor& x = inputs.at("x");
  const int64_t depth = x.shape().back();
  for (int64_t i = 0; i < x.size(); ++i) {
    const int64_t steps = i % depth % 16 == 0 ? 127 : random.Int(-127, 127);
    x.SetDouble(i, std::ldexp(steps, -7 - static_cast<int>(i / depth % 3)));
  }
  for (int64_t i = 0; experts > 0 && i < 2 * rows; ++i)
    inputs.at("i").SetInt(i, random.Int(0, experts - 1));
  return inputs;
}

}  // namespace graft::test
