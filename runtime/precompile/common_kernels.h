#pragma once

#include <absl/status/statusor.h>

#include <set>
#include <string>

namespace graft {

// The sources of the kernels that dense direct calls take on a GPU of this
// architecture, at any sizes: all of the CuFlash interface, and half-precision
// prompts and decode steps with grouped heads. Tensors are aligned to 16 bytes,
// the scale is positive, and there is no option but `causal`.
absl::StatusOr<std::set<std::string>> CommonKernelSources(int sm);

}  // namespace graft
