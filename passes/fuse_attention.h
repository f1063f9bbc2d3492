// The attention pass: recognise, gate, emit a Branch, select an arm.
#pragma once

#include <vector>

#include "graft/ir/graph.h"
#include "graft/passes/arm_request.h"
#include "graft/passes/decision.h"
#include "graft/passes/gate.h"
#include "graft/passes/phase.h"

namespace graft {

struct FuseOptions {
  Backend backend = Backend::kCuda;
  FlashArmCapability capability;
  ArmRequest arm;
  // Empty means DefaultPhases(graph).
  std::vector<Phase> phases;
  // Those that arm 0 would get, which lower its cost.
  Fusions fusions = AllFusions();
  // Whether the CPU gets an arm by cost, as it does in Graft's own executor.
  // Otherwise it gets one only under kFused and kMeasured.
  bool offer_cpu_arm = false;
};

// Gives a Branch to each site that is admitted in some phase, and returns a
// remark for every candidate. A Branch that is already there keeps its backend
// and, under kAuto, its choices. Declining changes nothing; nor does an error,
// such as the name of a kernel that the backend does not have.
absl::StatusOr<std::vector<Remark>> FuseAttention(Graph& graph,
                                                  const FuseOptions& options);

}  // namespace graft
