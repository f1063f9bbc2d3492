#include "graft/runtime/calls/direct_call.h"

#include <spdlog/spdlog.h>

#include "graft/backends/catalog.h"
#include "graft/ir/graph.h"
#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"
#include "graft/lowering/memory_plan.h"

namespace graft {
namespace {

// Planning sees the tensors themselves, and refuses exactly where an envelope
// can only be cautious.
std::vector<KernelEnvelope> DirectKernels() {
  std::vector<KernelEnvelope> kernels = BuiltinKernels();
  for (KernelEnvelope& kernel : kernels) {
    kernel.refuses.clear();
    kernel.shared_memory.clear();
  }
  return kernels;
}

std::vector<KernelEnvelope> OfferedUnasked(
    std::vector<KernelEnvelope> kernels) {
  std::erase_if(kernels, [](const KernelEnvelope& kernel) {
    return kernel.fixed_sizes && kernel.kind != AttentionKind::kBackward;
  });
  return kernels;
}

absl::Status CheckNamed(const std::string& name,
                        std::span<const KernelEnvelope> kernels,
                        const AttentionProblem& problem,
                        const DeviceInfo& device) {
  for (const KernelEnvelope& kernel : kernels) {
    if (kernel.name != name || kernel.backend != device.backend ||
        kernel.kind != problem.kind)
      continue;
    const Decision decision = Admit(problem, kernel, device);
    return decision.admitted() ? absl::OkStatus()
                               : absl::InvalidArgumentError(decision.text);
  }
  return InvalidArgument("{} has no {} attention kernel named {}",
                         device.ToString(), Name(problem.kind), Quote(name));
}

}  // namespace

absl::Status CheckMemory(std::string_view name, const TensorRef& tensor) {
  if (!tensor.present()) return InvalidArgument("{} is missing", name);
  GRAFT_RETURN_IF_ERROR(
      In(name, InferTypes(Parameter{tensor.type()}, {}).status()));
  if (tensor.strides.size() != tensor.shape.size()) {
    return InvalidArgument("{} has {} strides for rank {}", name,
                           tensor.strides.size(), tensor.rank());
  }
  if ((tensor.data == nullptr && tensor.size() > 0) ||
      reinterpret_cast<uintptr_t>(tensor.data) % SizeOf(tensor.dtype) != 0) {
    return InvalidArgument(
        "{} is at {}, which is null or not aligned to its {} elements", name,
        tensor.data, Name(tensor.dtype));
  }
  return absl::OkStatus();
}

absl::Status CheckWorkspace(const CallContext& context, int64_t needed) {
  if (context.workspace != nullptr &&
      reinterpret_cast<uintptr_t>(context.workspace) % kBufferAlignment == 0 &&
      context.workspace_bytes >= needed) {
    return absl::OkStatus();
  }
  return InvalidArgument(
      "the workspace is {} bytes at {}; it must be {} bytes, aligned to {}",
      context.workspace_bytes, context.workspace, needed, kBufferAlignment);
}

absl::StatusOr<std::vector<std::string>> Candidates(const CheckedCall& checked,
                                                    const DeviceInfo& device) {
  static const auto* const kAll = new std::vector(DirectKernels());
  static const auto* const kOffered = new std::vector(OfferedUnasked(*kAll));
  const std::string& named = checked.call.kernel;
  std::vector<std::string> kernels;
  if (!named.empty()) {
    GRAFT_RETURN_IF_ERROR(CheckNamed(named, *kAll, checked.problem, device));
    kernels.push_back(named);
  }
  for (Admission& each : RankKernels(checked.problem, *kOffered, device)) {
    if (each.kernel != named) kernels.push_back(std::move(each.kernel));
  }
  if (!kernels.empty()) return kernels;
  return absl::InvalidArgumentError(
      ChooseKernel(checked.problem, {*kOffered, {device}}, device.backend)
          .decision.text);
}

absl::StatusOr<PlannedCall> PlanCall(const Device& device,
                                     absl::StatusOr<CheckedCall> checked) {
  GRAFT_RETURN_IF_ERROR(checked.status());
  GRAFT_ASSIGN_OR_RETURN(
      KernelPlan plan,
      PlanFirstCandidate(*checked, device.info(), [&](const KernelCall& call) {
        absl::StatusOr<KernelPlan> planned = device.Plan(call);
        if (IsRefusal(planned.status()))
          spdlog::debug("{} refuses: {}", call.kernel,
                        Message(planned.status()));
        return planned;
      }));
  return PlannedCall{std::move(checked->call), std::move(plan)};
}

absl::Status LaunchCall(Device& device, const KernelPlan& plan,
                        const KernelCall& call, const CallContext& context) {
  if (plan.workspace_bytes() > 0)
    GRAFT_RETURN_IF_ERROR(CheckWorkspace(context, plan.workspace_bytes()));
  GRAFT_RETURN_IF_ERROR(
      plan.Launch({&call, context.workspace}, context.stream));
  return std::holds_alternative<attention::VarlenCall>(call.of) &&
                 context.index_errors == IndexErrors::kReturned
             ? device.ReadStatus(context.workspace, context.stream)
             : absl::OkStatus();
}

}  // namespace graft
