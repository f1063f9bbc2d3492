// The attention pass: recognise, gate, emit a Branch, select an arm.
#pragma once

#include <array>
#include <vector>

#include "graft/ir/graph.h"
#include "graft/passes/decision.h"
#include "graft/passes/gate.h"
#include "graft/passes/phase.h"

namespace graft {

enum class ArmPolicy : uint8_t {
  kAuto,        // Arm 1 where it is known to cost less.
  kDecomposed,  // Arm 0 everywhere.
  kFused,       // Arm 1 wherever it is admitted, on the CPU too.
};

constexpr auto EnumNames(ArmPolicy) {
  return std::array{"auto", "decomposed", "fused"};
}

struct FuseOptions {
  Backend backend = Backend::kCuda;
  FlashArmCapability capability;
  ArmPolicy arm = ArmPolicy::kAuto;
  // Empty means DefaultPhases(graph).
  std::vector<Phase> phases;
};

// Gives a Branch to each site that is admitted in some phase, and returns a
// remark for every candidate. A Branch that is already there keeps its backend
// and, under kAuto, its choices. Declining changes nothing; nor does an error.
absl::StatusOr<std::vector<Remark>> FuseAttention(Graph& graph,
                                                  const FuseOptions& options);

}  // namespace graft
