// The stages of a direct kernel call: check, plan, launch.
#pragma once

#include <string>
#include <string_view>

#include "graft/backends/calls/kernel_call.h"
#include "graft/backends/device.h"
#include "graft/ir/support/status.h"
#include "graft/passes/gate.h"
#include "graft/runtime/calls/call_family.h"

namespace graft {

// That a tensor is present, and that its description is sound.
absl::Status CheckMemory(std::string_view name, const TensorRef& tensor);

absl::Status CheckWorkspace(const CallContext& context, int64_t needed);

struct CheckedCall {
  KernelCall call;  // Its kernel is the one that the caller named, if any.
  AttentionProblem problem;
};

// No tensor is read.
absl::StatusOr<CheckedCall> CheckCall(const FlashArguments& arguments);
absl::StatusOr<CheckedCall> CheckCall(const LinearArguments& arguments);
absl::StatusOr<CheckedCall> CheckCall(const BackwardArguments& arguments);
absl::StatusOr<CheckedCall> CheckCall(const VarlenArguments& arguments);

// For arguments that differ from checked ones only in their addresses.
KernelCall BindCall(const FlashArguments& arguments);
KernelCall BindCall(const LinearArguments& arguments);
KernelCall BindCall(const BackwardArguments& arguments);
absl::StatusOr<KernelCall> BindCall(const VarlenArguments& arguments);

// The gate's list for a call, led by the kernel that the call names; or why
// that one, or every one, does not admit it. A kernel that plans for each shape
// is there only if it is named, or for gradients: training repeats its shapes.
absl::StatusOr<std::vector<std::string>> Candidates(const CheckedCall& checked,
                                                    const DeviceInfo& device);

// What `plan(call)` gives for the first candidate that does not refuse. The
// device need not be present.
template <class Planner>
auto PlanFirstCandidate(CheckedCall& checked, const DeviceInfo& device,
                        Planner plan) -> decltype(plan(checked.call)) {
  GRAFT_ASSIGN_OR_RETURN(const std::vector<std::string> kernels,
                         Candidates(checked, device));
  for (size_t i = 0;; ++i) {
    checked.call.kernel = kernels[i];
    auto planned = plan(checked.call);
    if (!IsRefusal(planned.status()) || i + 1 == kernels.size()) return planned;
  }
}

struct PlannedCall {
  KernelCall call;
  KernelPlan plan;
};

absl::StatusOr<PlannedCall> PlanCall(const Device& device,
                                     absl::StatusOr<CheckedCall> checked);

// Checks the workspace, and waits for a packed call's verdict if the context
// asks for that.
absl::Status LaunchCall(Device& device, const KernelPlan& plan,
                        const KernelCall& call, const CallContext& context);

// All three stages.
template <class Arguments>
absl::Status CallOnce(Device& device, const Arguments& arguments,
                      const CallContext& context,
                      std::string_view name = CallFamily<Arguments>::kName) {
  GRAFT_ASSIGN_OR_RETURN(const PlannedCall planned,
                         In(name, PlanCall(device, CheckCall(arguments))));
  return In(name, LaunchCall(device, planned.plan, planned.call, context));
}

template <class Arguments>
absl::StatusOr<int64_t> PlannedWorkspace(const Device& device,
                                         const Arguments& arguments) {
  GRAFT_ASSIGN_OR_RETURN(
      const PlannedCall planned,
      In(CallFamily<Arguments>::kName, PlanCall(device, CheckCall(arguments))));
  return planned.plan.workspace_bytes();
}

}  // namespace graft
