#include "graft/tests/support/product_case.h"

#include <cmath>

namespace graft::test {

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
  const Value stack = b.Add(
      Constant{random.Values(dtype,
                             weights_first ? Extents{experts, columns, depth}
                                           : Extents{experts, depth, columns},
                             1 / std::sqrt(depth))});
  const Value matrices = b.Add(Gather{}, {stack, indices});
  return Must(b.Finish(
      {{"y", weights_first
                 ? b.Add(MatMul{}, {matrices, b.Permute(x, {0, 1, 3, 2})})
                 : b.Add(MatMul{}, {x, matrices})}}));
}

TensorMap ExpertsCase::Inputs(int64_t tokens, Random& random) const {
  Tensor indices(DType::kI64, {tokens, chosen});
  // The first experts are chosen most.
  for (int64_t i = 0; i < indices.size(); ++i)
    indices.SetInt(i, random.Int(0, random.Int(0, experts - 1)));
  return {{"x", random.Values(dtype, {tokens, 1, 1, depth})}, {"i", indices}};
}

}  // namespace graft::test
