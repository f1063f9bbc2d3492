// Packed weights as codes.cuh and slab.cuh want them described.
#pragma once

#include "graft/backends/cuda/codegen/instruction_writer.h"
#include "graft/backends/cuda/codegen/kernel_text.h"

namespace graft::cuda {

class PackedFormat {
 public:
  // How a kernel takes the codes.
  struct Use {
    int64_t slab_depth = 0;
    int64_t most_held = 0;  // Codes of a column, in a warp's registers.
    bool warpgroups = false;
    bool digits = false;  // As digits.cuh does.
    bool bulk = false;    // Copied by TMA.
  };

  // `operands` are the op's, among the inputs of the instruction.
  PackedFormat(Dequantize op, const Instruction& instruction,
               std::span<const size_t> operands);

  // In shared memory, for a multiple of kChunkCodes.
  int64_t SlabBytes(int64_t depth) const;
  // Whether the scales lose no more in the type of the weights than those do.
  bool ScalesInHalves() const;
  // The longest blocks that divide both `most` and a column's chunks, and
  // within which the codes share their scale.
  int64_t Block(int64_t most) const;
  // Whether digits.cuh takes such blocks, and has less to do than slab.cuh.
  bool SuitsDigits(int64_t block) const;
  void AddTo(ConfigText& text, const Use& use) const;

 private:
  // Of bf16, for an element of the rows.
  int Terms() const { return op_.to == DType::kF32 && !op_.narrows ? 3 : 1; }

  Dequantize op_;
  int64_t bits_;
  std::vector<DType> types_;  // Of the op's operands.
};

// The address of the panel of `column`, in the input that a variable `operand`
// picks. `leading` are the coordinates before the panel's.
std::string PanelAddress(InstructionWriter& writer,
                         std::span<const size_t> operands, Coordinates leading,
                         const std::string& column);

}  // namespace graft::cuda
