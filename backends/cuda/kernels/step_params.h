// The argument of every generated kernel; the host compiles this file too.
#pragma once

#include "graft/backends/attention/params.h"

namespace graft::cuda {

// A gather's data, indexed axes and eight indices.
inline constexpr int kMaxStepInputs = 10;
// The side of the square of a product that one block computes.
inline constexpr int kProductTile = 16;

struct StepParams {
  const void* inputs[kMaxStepInputs];  // NOLINT(modernize-avoid-c-arrays)
  void* output;
  attention::Int64* sizes;  // The symbols' values, in the order of their names.
  attention::Fault* fault;
  int step;  // From 1.
};

}  // namespace graft::cuda
