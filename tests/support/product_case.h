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

  Graph Build(Random& random) const;
  TensorMap Inputs(int64_t tokens, Random& random) const;
};

}  // namespace graft::test
