// Runs a row chain a tile at a time, so that its values stay in the L1 cache.
// Each op gives the bits that it would alone.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "graft/backends/cpu/vector/vector.h"
#include "graft/backends/tensor_ref.h"
#include "graft/lowering/program.h"

namespace graft::cpu {

class Chain {
 public:
  // For a fused instruction whose region passes IsRowChain. It broadcasts the
  // instruction's inputs to the shapes that Run takes.
  explicit Chain(Instruction& instruction);

  void Run(std::span<const TensorRef> inputs, const TensorRef& output) const;

 private:
  class Compiler;
  class Tiles;

  // One value of a tile, as floats.
  struct Term {
    enum class Kind : uint8_t {
      kInput,
      kConstant,
      kApply,
      kRound,
      kSum,
      kMean,
      kSpread  // Repeats the element of each row along it.
    };

    Kind kind = Kind::kInput;
    bool per_row = false;                  // It has one element for each row.
    bool steady = false;                   // It is the same in each tile.
    std::array<int, 3> of = {-1, -1, -1};  // Earlier terms.
    int input = 0;
    float constant = 0;
    TermKernel kernel = nullptr;
    DType dtype = DType::kF32;  // That it rounds to.
    int slot = 0;               // The row of scratch memory that holds it.
  };

  std::vector<Term> terms_;  // The last is the result.
  int slots_ = 0;
  // If no term is per row, each element is a row.
  int64_t length_ = 1;
};

}  // namespace graft::cpu
