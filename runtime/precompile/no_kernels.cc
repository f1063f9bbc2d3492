#include "graft/backends/cuda/jit/compiler.h"

namespace graft::cuda {

std::span<const PrecompiledKernel> PrecompiledKernels() { return {}; }

}  // namespace graft::cuda
