#include "graft/runtime/provider/runner.h"

#include <absl/cleanup/cleanup.h>

#include <algorithm>

#include "graft/backends/device.h"
#include "graft/ir/support/host_pool.h"
#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"

namespace graft::onnx {
namespace {

constexpr size_t kMostVariants = 6;

absl::StatusOr<Claim::Inputs> InputsOf(const FusedNode& node,
                                       Ort::KernelContext context) {
  Claim::Inputs inputs;
  for (size_t i = 0; i < node.inputs.size(); ++i) {
    const Ort::ConstValue value = context.GetInput(i);
    const auto type = value.GetTensorTypeAndShapeInfo();
    GRAFT_ASSIGN_OR_RETURN(const DType dtype, ToDType(type.GetElementType()));
    inputs[node.inputs[i]] = TensorRef::Dense(
        const_cast<void*>(value.GetTensorRawData()), dtype, type.GetShape());
  }
  return inputs;
}

// A caller that binds an output itself may have it anywhere.
class Outputs {
 public:
  Outputs(const FusedNode& node, Ort::KernelContext context)
      : node_(node), context_(context) {}

  void* Allocate(const std::string& name, DType dtype, const Extents& shape) {
    void* address = AddressOf(name, shape);
    if (address != nullptr &&
        reinterpret_cast<uintptr_t>(address) % kBoundAlignment == 0)
      return address;
    return (elsewhere[name] = Tensor(dtype, shape)).mutable_data();
  }

  void Deliver() {
    for (const auto& [name, tensor] : elsewhere) {
      if (void* address = AddressOf(name, tensor.shape()))
        tensor.bytes().copy(static_cast<char*>(address), tensor.byte_size());
    }
  }

  TensorMap elsewhere;

 private:
  void* AddressOf(const std::string& name, const Extents& shape) const {
    const auto found = std::ranges::find(node_.outputs, name);
    if (found == node_.outputs.end()) return nullptr;
    return context_.GetOutput(found - node_.outputs.begin(), shape)
        .GetTensorMutableRawData();
  }

  const FusedNode& node_;
  Ort::KernelContext context_;
};

absl::Status LaunchInPlace(c::SessionCache& plans, const Claim::Inputs& inputs,
                           Outputs& outputs) {
  const Graph& graph = plans.model();
  LaunchArguments launch;
  for (const Value parameter : graph.body.parameters()) {
    const std::string& name = graph.body.node(parameter).name;
    launch.inputs[name] = inputs.at(name);
  }
  launch.allocate = [&](size_t output, DType dtype, const Extents& shape) {
    return outputs.Allocate(graph.result_names[output], dtype, shape);
  };
  GRAFT_RETURN_IF_ERROR(plans.Launch(launch));
  return plans.Wait();
}

absl::Status RunWithCopies(c::SessionCache& plans, const Claim::Inputs& inputs,
                           Outputs& outputs) {
  TensorMap tensors;
  for (const auto& [name, input] : inputs) tensors[name] = ElementsOf(input);
  GRAFT_ASSIGN_OR_RETURN(outputs.elsewhere, plans.Run(tensors));
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::unique_ptr<Runner>> Runner::Create(
    const std::string& device, ArmPolicy arm) {
  std::unique_ptr<Runner> runner(new Runner(device, arm));
  GRAFT_ASSIGN_OR_RETURN(std::unique_ptr<Lane> lane, runner->TakeLane());
  runner->idle_.push_back(std::move(lane));
  return runner;
}

absl::StatusOr<std::unique_ptr<Runner::Lane>> Runner::TakeLane() {
  if (const std::scoped_lock lock(mutex_); !idle_.empty()) {
    std::unique_ptr<Lane> lane = std::move(idle_.back());
    idle_.pop_back();
    return lane;
  }
  GRAFT_ASSIGN_OR_RETURN(std::shared_ptr<Device> device, OpenDevice(device_));
  return std::make_unique<Lane>(Lane{std::move(device)});
}

absl::StatusOr<c::SessionCache*> Runner::PlansFor(const FusedNode& node,
                                                  const Claim::Variant& variant,
                                                  const Claim::Inputs& inputs,
                                                  Lane& lane) const {
  Plans& plans = lane.plans[&node];
  const auto found =
      std::ranges::find(plans, variant.key, &Plans::value_type::first);
  if (found != plans.end()) {
    plans.splice(plans.begin(), plans, found);
  } else {
    GRAFT_ASSIGN_OR_RETURN(Graph graph, node.claim.GraphFor(variant, inputs));
    if (plans.size() == kMostVariants) plans.pop_back();
    plans.emplace_front(
        variant.key,
        c::SessionCache(std::move(graph), lane.device, {.arm = arm_}));
  }
  return &plans.front().second;
}

absl::Status Runner::Run(const FusedNode& node, Ort::KernelContext context) {
  using Work = absl::FunctionRef<void()>;
  const auto share = [&](size_t workers, Work work) {
    context.ParallelFor(
        [](void* given, size_t) { (*static_cast<Work*>(given))(); }, workers, 0,
        &work);
  };
  const HostPool pool(share);
  GRAFT_ASSIGN_OR_RETURN(Claim::Inputs inputs, InputsOf(node, context));
  const Claim::Variant variant = node.claim.Choose(inputs);
  GRAFT_ASSIGN_OR_RETURN(std::unique_ptr<Lane> lane, TakeLane());
  const absl::Cleanup give_back = [&] {
    const std::scoped_lock lock(mutex_);
    idle_.push_back(std::move(lane));
  };
  GRAFT_ASSIGN_OR_RETURN(c::SessionCache * plans,
                         PlansFor(node, variant, inputs, *lane));
  Outputs outputs(node, context);
  GRAFT_RETURN_IF_ERROR(Describe(*lane->device).backend == Backend::kCpu
                            ? LaunchInPlace(*plans, inputs, outputs)
                            : RunWithCopies(*plans, inputs, outputs));
  outputs.Deliver();
  return absl::OkStatus();
}

}  // namespace graft::onnx
