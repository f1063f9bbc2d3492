// Writes the CUDA source of an instruction.
#pragma once

#include "graft/backends/cuda/codegen/instruction_writer.h"

namespace graft::cuda {

struct GeneratedKernel {
  KernelSource source;
  // Blocks that would finish the instruction in one round.
  Dim blocks;
  bool loops = true;  // Any fewer will do, in more rounds.
};

// For a chain, or any single op that has no kernel of its own. The kernel takes
// InstructionParams, and may be launched before the previous one has finished.
GeneratedKernel Generate(const Instruction& instruction,
                         const SymbolRanges& symbols);

// The functions that flash/append.cuh wants of its Config.
std::string AppendFunctions(const Instruction& instruction,
                            const SymbolRanges& symbols);
// Those that recurrence/fused.cuh wants.
std::string TokenFunctions(const Instruction& instruction,
                           const SymbolRanges& symbols);

// Adds 1 to the symbols at these positions.
KernelSource AdvanceSource(const std::vector<int64_t>& positions);

}  // namespace graft::cuda

// What each folder under fusions/ defines for the GPU: the kernel of an
// instruction that holds its fused op.
#define GRAFT_FUSION(enumerator, folder)                              \
  namespace graft::fusions::folder {                                  \
  cuda::GeneratedKernel WriteKernel(cuda::InstructionWriter& writer); \
  }
#include "graft/ir/fusions.def"
#undef GRAFT_FUSION
