// Packed weights as codes.cuh and slab.cuh want them described.
#pragma once

#include "graft/backends/cuda/codegen/instruction_writer.h"
#include "graft/backends/cuda/codegen/kernel_text.h"

namespace graft::cuda {

class PackedFormat {
 public:
  // `operands` are the op's, among the inputs of the instruction.
  PackedFormat(Dequantize op, const Instruction& instruction,
               std::span<const size_t> operands);

  // In shared memory, for a multiple of kChunkCodes.
  int64_t SlabBytes(int64_t depth) const;
  // Whether the scales lose no more in the type of the weights than those do.
  bool ScalesInHalves() const;
  // A warp holds at most `most_held` codes of a column in registers.
  void AddTo(ConfigText& text, int64_t slab_depth, int64_t most_held,
             bool warpgroups = false) const;

 private:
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
