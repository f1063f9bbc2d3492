// Products that take each of the GPU's kernels.
#pragma once

#include "graft/tests/support/packed_case.h"

namespace graft::test {

// A norm of `x`, then a gated pair of products `y`, and a sibling `z` with a
// residual.
struct GatedCase {
  DType dtype = DType::kBF16;
  Dim rows;  // Its symbol, if any, is `n`.
  int64_t depth = 0;
  int64_t columns = 0;
  std::optional<int> format;  // As of PackedMatrix.

  Graph Build(Random& random) const;
};

// Each of `n` tokens `x` meets the `chosen` matrices that `i` names.
struct ExpertsCase {
  DType dtype = DType::kBF16;
  int64_t experts = 0;
  int64_t chosen = 0;
  int64_t depth = 0;
  int64_t columns = 0;
  bool weights_first = false;
  // The halves of that product, with a bias for each expert, gate each other.
  // The same experts then take that back to the depth.
  bool is_layer = false;

  Graph Build(Random& random) const;
  TensorMap Inputs(int64_t tokens, Random& random) const;
};

// `n` rows `x` of i8 times packed integers, or times two chosen of `experts`.
struct IntegerCase {
  int bits = 8;
  int64_t depth = 0;
  int64_t columns = 0;
  std::optional<DType> zeros;  // One for each column; else one for all.
  int64_t experts = 0;

  Graph Build(Random& random) const;
  TensorMap Inputs(int64_t rows, Random& random) const;
};

}  // namespace graft::test
