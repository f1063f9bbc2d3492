// Writes the CUDA source of a step. Symbols become s0, s1, ..., which kernels
// read from device memory; no name from a model reaches the source.
#pragma once

#include <string_view>

#include "graft/backends/cuda/gpu.h"

namespace graft::cuda {

// The type that stores `dtype` in kernels/scalar.cuh.
std::string_view DeviceType(DType dtype);

// An elementwise function of widened operands.
std::string ApplySource(Fn fn, const std::vector<std::string>& operands);

struct GeneratedKernel {
  KernelSource source;
  // Blocks that would finish the step in one round. Fewer take more rounds.
  Dim blocks;
};

// For any step but attention. The kernel takes StepParams whose pointers have
// the constant part of each view's offset added.
GeneratedKernel Generate(const Step& step, const SymbolRanges& symbols);

// Adds `step` to the symbol at `position`.
KernelSource AdvanceSource(int64_t position, int64_t step);

}  // namespace graft::cuda
