#include "graft/backends/cuda/planner.h"

#include "graft/backends/catalog.h"
#include "graft/backends/cuda/flash/varlen.h"
#include "graft/backends/cuda/libraries/cudnn_padded.h"
#include "graft/ir/support/status.h"

namespace graft::cuda {
namespace {

template <class Family>
absl::StatusOr<Launches> PlanExactCudnn(Cudnn& cudnn, const KernelCall& call) {
  GRAFT_ASSIGN_OR_RETURN(const CudnnPlan<Family> plan,
                         cudnn.Plan(call.As<Family>()));
  return Launches{
      .kernel = call.kernel,
      .workspace_bytes = plan.workspace_bytes,
      .queue = [plan](const KernelCall& bound, const LaunchSite& site) {
        return plan.launch(bound.As<Family>(), site.workspace, site.stream);
      }};
}

absl::StatusOr<Launches> PlanCudnn(Cudnn* cudnn, const KernelCall& call) {
  if (cudnn == nullptr) return Unavailable("no one plan serves these sizes");
  if (call.kernel == kCudnnPadded)
    return PlanPaddedCudnn(*cudnn, call.As<attention::Call>());
  return call.kernel == kCudnn
             ? PlanExactCudnn<attention::Call>(*cudnn, call)
             : PlanExactCudnn<attention::BackwardCall>(*cudnn, call);
}

struct FamilyPlanner {
  absl::StatusOr<Launches> operator()(const attention::Call& call) const {
    return PlanDense(call, kernel, gpu, options.dense);
  }
  absl::StatusOr<Launches> operator()(const attention::VarlenCall& call) const {
    return PlanPacked(call, kernel, gpu,
                      {options.dense.tuning, options.dense.serves_smaller,
                       options.layers, options.dense.append_functions});
  }
  absl::StatusOr<Launches> operator()(const attention::LinearCall& call) const {
    return PlanLinear(call, kernel, gpu, options.linear);
  }
  absl::StatusOr<Launches> operator()(
      const attention::RecurrentCall& call) const {
    return kernel == kRecurrenceChunked
               ? PlanChunks(call, gpu)
               : PlanTokens(call, gpu, options.recurrence);
  }
  absl::StatusOr<Launches> operator()(
      const attention::BackwardCall& call) const {
    return PlanBackward(call, kernel, gpu, options.backward);
  }

  std::string_view kernel;
  const DeviceInfo& gpu;
  const PlanOptions& options;
};

}  // namespace

absl::StatusOr<Launches> PlanLaunches(const KernelCall& call,
                                      const DeviceInfo& gpu,
                                      const PlanOptions& options) {
  if (call.kernel != kCudnn && call.kernel != kCudnnPadded &&
      call.kernel != kBackwardCudnn)
    return std::visit(FamilyPlanner{call.kernel, gpu, options}, call.of);
  absl::StatusOr<Launches> planned = PlanCudnn(options.cudnn, call);
  if (!planned.ok()) return Refusal(Message(planned.status()));
  return planned;
}

absl::StatusOr<KernelPlan> LoadPlan(Gpu& gpu, Launches launches,
                                    StreamHandle queue) {
  GRAFT_ASSIGN_OR_RETURN(std::vector<Kernel> kernels,
                         gpu.Load(launches.sources));
  return KernelPlan(
      std::move(launches.kernel), launches.workspace_bytes,
      [&gpu, queue, kernels = std::move(kernels),
       launch = std::move(launches.queue)](const Bindings& bound,
                                           Stream stream) {
        return launch(
            *bound.call,
            {&gpu, kernels, stream ? static_cast<StreamHandle>(*stream) : queue,
             bound.workspace});
      });
}

}  // namespace graft::cuda
