// Random products with packed weights and chosen experts.
#pragma once

#include "graft/ir/builder.h"
#include "graft/tests/support/testing.h"

namespace graft::test {

// The rows are `x`, and with experts `i` chooses some for each. The symbol `n`
// counts them.
struct PackedCase {
  Graph graph;
  DType dtype = DType::kF32;
  int64_t experts = 0;
  bool narrows = false;

  // Cases of consecutive numbers take the codebooks and widths in turn.
  static PackedCase Make(int number);
  // With these in place of random ones.
  static PackedCase Make(int number, DType dtype, int64_t columns,
                         int64_t depth);

  // Each 16 elements of a row are multiples of 1/127 of their largest, so to
  // narrow them loses nothing.
  TensorMap Inputs(int64_t rows, Random& random) const;
  // That of each output, from the rounding of the weights and the result.
  double Tolerance() const { return reference::Tolerance(dtype); }
};

inline constexpr int kCodeFormats = 9;

// From this number on, the formats have groups of 128. It has four bits.
inline constexpr int kLongGroups = 1000 * kCodeFormats;

// A matrix [depth, columns] in a format that `number` picks, whose products
// with normal rows are about normal too.
Value PackedMatrix(Builder& b, int number, DType dtype, int64_t depth,
                   int64_t columns, Random& random);

}  // namespace graft::test
