// The pass for every fusion but attention: group, gate, emit a Branch, select.
#pragma once

#include <vector>

#include "graft/passes/arm_request.h"
#include "graft/passes/decision.h"
#include "graft/passes/phase.h"

namespace graft {

struct KernelFusionOptions {
  DeviceInfo device;
  std::vector<FusedKernel> kernels;
  Fusions fusions = AllFusions();
  // Its policy, and its pins that name a kind. Under kMeasured, cost decides.
  ArmRequest arm;

  // The device's kernel of that kind, if the request may take it.
  const FusedKernel* Offered(Fused::Kind kind) const;
};

// For a graph that ResolveBranches made for the phase, as what fuses depends on
// the sizes. Each group of ops that a kernel admits gets a Branch whose arm 1
// is one `fused` op, and a remark under the Branch's name. A product with
// weights that is not admitted gets a remark too. An error changes nothing.
absl::StatusOr<std::vector<Remark>> FuseKernels(
    Graph& graph, const Phase& phase, const KernelFusionOptions& options);

// A pin of a kind must name some node of the model, and no kernel.
absl::Status CheckFusionPins(const Graph& model, const ArmRequest& request);

// `graph` with the arm that each Branch has for the phase in its place, and
// with primitives for each dequantize outside a fused op. Unlike
// ResolveBranches, it takes the choices on trust.
absl::StatusOr<Graph> InlineArms(const Graph& graph, const std::string& phase);

}  // namespace graft
