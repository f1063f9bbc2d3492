#include "graft/runtime/verify/trace.h"

#include "graft/ir/builder.h"
#include "graft/ir/support/status.h"
#include "graft/runtime/session.h"

namespace graft {

absl::StatusOr<std::vector<TracedStage>> TraceStages(
    const Graph& graph, const TensorMap& inputs,
    const std::shared_ptr<Device>& device) {
  std::vector<TracedStage> stages;
  SessionOptions options{.arm = ArmPolicy::kDecomposed};
  options.stage_observer = [&](const Graph& stage, const TensorMap& given,
                               const SymbolValues& sizes) -> absl::Status {
    GRAFT_ASSIGN_OR_RETURN(
        Graph fixed, SubstituteSymbols(stage, {sizes.begin(), sizes.end()}));
    fixed.symbols.clear();
    stages.push_back({std::move(fixed), given});
    return absl::OkStatus();
  };
  GRAFT_ASSIGN_OR_RETURN(Session session,
                         Session::CreateFor(graph, inputs, device, options));
  GRAFT_RETURN_IF_ERROR(session.Run(inputs).status());
  return stages;
}

}  // namespace graft
