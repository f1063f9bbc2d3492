// What every direct kernel call does before it queues anything.
#pragma once

#include <string>
#include <string_view>

#include "graft/backends/calls/backward_call.h"
#include "graft/backends/device.h"
#include "graft/passes/gate.h"
#include "graft/runtime/dense_attention.h"

namespace graft {

// That a tensor is present, and that its description is sound.
absl::Status CheckMemory(std::string_view name, const TensorRef& tensor);

absl::Status CheckWorkspace(const CallContext& context, int64_t needed);

// The kernel `wanted`, or else the one that the pass would choose; or why that
// does not admit the problem. A kernel that plans for each shape runs only if
// it is named, or for gradients: training repeats its shapes.
absl::StatusOr<std::string> SelectKernel(const AttentionProblem& problem,
                                         const DeviceInfo& device,
                                         const std::string& wanted);

// Checks the arguments and selects the kernel. The device need not be present,
// and no tensor is read, so a plan for the result can list its kernels ahead of
// time.
absl::StatusOr<attention::Call> MakeCall(const DeviceInfo& device,
                                         const FlashArguments& arguments);
absl::StatusOr<attention::LinearCall> MakeCall(
    const DeviceInfo& device, const LinearArguments& arguments);
absl::StatusOr<attention::BackwardCall> MakeCall(
    const DeviceInfo& device, const BackwardArguments& arguments);

}  // namespace graft
