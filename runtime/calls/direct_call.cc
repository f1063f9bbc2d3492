#include "graft/runtime/calls/direct_call.h"

#include "graft/backends/catalog.h"
#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"
#include "graft/lowering/memory_plan.h"

namespace graft {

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

absl::StatusOr<std::string> SelectKernel(const AttentionProblem& problem,
                                         const DeviceInfo& device,
                                         const std::string& wanted) {
  static const auto* const kKernels = new std::vector(BuiltinKernels());
  FlashArmCapability capability{{}, {device}};
  for (const KernelEnvelope& kernel : *kKernels) {
    const bool offered =
        !kernel.fixed_sizes || kernel.kind == AttentionKind::kBackward;
    if (kernel.backend == device.backend && kernel.kind == problem.kind &&
        (wanted.empty() ? offered : kernel.name == wanted))
      capability.kernels.push_back(kernel);
  }
  if (capability.kernels.empty()) {
    return InvalidArgument("{} has no {} attention kernel named {}",
                           device.ToString(), Name(problem.kind),
                           Quote(wanted));
  }
  Admission admission = ChooseKernel(problem, capability, device.backend);
  if (!admission.decision.admitted())
    return absl::InvalidArgumentError(admission.decision.text);
  return std::move(admission.kernel);
}

}  // namespace graft
