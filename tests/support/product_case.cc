#include "graft/tests/support/product_case.h"

#include <cmath>

#include "graft/ir/support/arithmetic.h"

namespace graft::test {
namespace {

Tensor RandomBytes(DType dtype, Extents shape, Random& random) {
  Tensor bytes(dtype, std::move(shape));
  for (int64_t i = 0; i < bytes.size(); ++i)
    bytes.SetInt(i, random.Int(0, 255) - (dtype == DType::kI8 ? 128 : 0));
  return bytes;
}

}  // namespace

Graph GatedCase::Build(Random& random) const {
  Builder b;
  const Value x = b.Input("x", {dtype, {rows, depth}});
  const Value residual = b.Input("r", {dtype, {rows, columns + 3}});
  const Value size =
      b.Add(Reduce{Reduction::kMax, 1}, {b.Apply(Fn::kAbs, {x})});
  const Value normed = b.Apply(Fn::kDiv, {x, size});
  const auto project = [&](int64_t width) {
    return b.Add(
        MatMul{},
        {normed, format ? PackedMatrix(b, *format, dtype, depth, width, random)
                        : b.Add(Constant{random.Values(
                              dtype, {depth, width}, 3 / std::sqrt(depth))})});
  };
  const Value gate = b.Apply(Fn::kTanh, {project(columns)});
  const Value y = b.Apply(Fn::kMul, {gate, project(columns)});
  const Value z = b.Apply(Fn::kAdd, {project(columns + 3), residual});
  Graph graph = Must(b.Finish({{"y", y}, {"z", z}}));
  if (!rows.is_constant()) graph.symbols["n"] = {0, 40};
  return graph;
}

Graph ExpertsCase::Build(Random& random) const {
  Builder b;
  const Dim n = Dim::Symbol("n");
  const Value x = b.Input("x", {dtype, {n, 1, 1, depth}});
  const Value indices = b.Input("i", {DType::kI64, {n, chosen}});
  const auto multiply = [&](Value rows, int64_t from, int64_t to) {
    const Value stack = b.Add(Constant{random.Values(
        dtype,
        weights_first ? Extents{experts, to, from} : Extents{experts, from, to},
        1 / std::sqrt(from))});
    const Value matrices = b.Add(Gather{}, {stack, indices});
    return weights_first
               ? b.Add(MatMul{}, {matrices, b.Permute(rows, {0, 1, 3, 2})})
               : b.Add(MatMul{}, {rows, matrices});
  };
  Value y = multiply(x, depth, columns);
  if (is_layer) {
    const Value biases =
        b.Add(Constant{random.Values(dtype, {experts, 1, columns})});
    y = b.Apply(Fn::kAdd, {b.ReshapeTo(y, {n, chosen, 1, columns}),
                           b.Add(Gather{}, {biases, indices})});
    const int64_t half = columns / 2;
    const Value gate = b.Apply(Fn::kTanh, {b.Add(Slice{3, 0, half}, {y})});
    y = multiply(b.Apply(Fn::kMul, {gate, b.Add(Slice{3, half, half}, {y})}),
                 half, depth);
  }
  return Must(b.Finish({{"y", y}}));
}

TensorMap ExpertsCase::Inputs(int64_t tokens, Random& random) const {
  Tensor indices(DType::kI64, {tokens, chosen});
  // The first experts are chosen most.
  for (int64_t i = 0; i < indices.size(); ++i)
    indices.SetInt(i, random.Int(0, random.Int(0, experts - 1)));
  return {{"x", random.Values(dtype, {tokens, 1, 1, depth})}, {"i", indices}};
}

Graph IntegerCase::Build(Random& random) const {
  Builder b;
  const Dim n = Dim::Symbol("n");
  const Value x = b.Input("x", {DType::kI8, {n, 1, 1, depth}});
  const Value indices =
      experts > 0 ? b.Input("i", {DType::kI64, {n, 2}}) : Value{};
  const auto part = [&](DType dtype, Extents shape) {
    shape.insert(shape.begin(), CeilDiv(columns, kPanelRows));
    if (experts > 0) shape.insert(shape.begin(), experts);
    const Value all = b.Add(Constant{RandomBytes(dtype, shape, random)});
    return experts > 0 ? b.Add(Gather{}, {all, indices}) : all;
  };
  const int64_t chunks = CeilDiv(depth, kChunkCodes);
  Dequantize op{.rows = columns,
                .depth = depth,
                .group = chunks * kChunkCodes,
                .zero = zeros ? 0 : 3,
                .to = DType::kI32};
  std::vector<Value> parts = {
      part(DType::kU8, {chunks, bits, kPanelRows, kStepCodes})};
  if (zeros) {
    op.inputs = {GroupInput::kZeros};
    parts.push_back(part(*zeros, {1, kPanelRows}));
  }
  const Value weights = b.Permute(
      b.Add(op, parts), experts > 0 ? Extents{0, 1, 3, 2} : Extents{1, 0});
  return Must(
      b.Finish({{"y", b.Add(MatMul{}, {b.CastTo(x, DType::kI32), weights})}}));
}

TensorMap IntegerCase::Inputs(int64_t rows, Random& random) const {
  TensorMap inputs =
      ExpertsCase{.experts = experts, .chosen = experts > 0 ? 2 : 0}.Inputs(
          rows, random);
  if (experts == 0) inputs.erase("i");
  Tensor& x = inputs["x"] =
      RandomBytes(DType::kI8, {rows, 1, 1, depth}, random);
  // The first row has the largest sums.
  for (int64_t i = 0; i < std::min(depth, x.size()); ++i) x.SetInt(i, -128);
  return inputs;
}

}  // namespace graft::test
