// The argument of every generated kernel; the host compiles this file too.
#pragma once

#include "graft/backends/calls/params.h"

namespace graft::cuda {

inline constexpr int kMaxInstructionInputs = 32;
inline constexpr int kMaxInstructionOutputs = 8;
// The side of the square of a product that one block computes.
inline constexpr int kProductTile = 16;
// The threads that work out one row beside a token of a recurrence.
inline constexpr int kTokenTeamThreads = 128;

struct InstructionParams {
  const void*
      inputs[kMaxInstructionInputs];      // NOLINT(modernize-avoid-c-arrays)
  void* outputs[kMaxInstructionOutputs];  // NOLINT(modernize-avoid-c-arrays)
  attention::Int64* sizes;  // The symbols' values, in the order of their names.
  attention::Fault* fault;
  void* workspace;
  int instruction;  // From 1.
  // Two runs of a later instruction's weights, for the L2 cache.
  int ahead_bytes;       // Of each.
  const void* ahead[2];  // NOLINT(modernize-avoid-c-arrays)
};

}  // namespace graft::cuda
