#include "graft/runtime/attention_plan.h"

#include <bit>

#include "graft/ir/support/text.h"
#include "graft/runtime/calls/direct_call.h"

namespace graft {
namespace {

// No kernel gains from more than 16 bytes.
int AlignmentOf(const TensorRef& tensor) {
  return 1 << std::countr_zero(reinterpret_cast<uintptr_t>(tensor.data) | 16);
}

std::string TypeText(const TensorRef& tensor) {
  return tensor.present() ? tensor.type().ToString() : "absent";
}

// An axis of one entry has no stride to speak of.
bool SameStrides(const TensorRef& a, const TensorRef& b) {
  if (a.strides.size() != b.strides.size()) return false;
  for (size_t axis = 0; axis < a.strides.size(); ++axis) {
    if (a.shape[axis] > 1 && a.strides[axis] != b.strides[axis]) return false;
  }
  return true;
}

absl::Status CheckBinding(std::string_view name, const TensorRef& given,
                          const TensorRef& planned) {
  if (!given.present() && !planned.present()) return absl::OkStatus();
  if (given.present() != planned.present() || given.dtype != planned.dtype ||
      given.shape != planned.shape) {
    return InvalidArgument("{} is {}, but in the plan it is {}", name,
                           TypeText(given), TypeText(planned));
  }
  if (!SameStrides(planned, given)) {
    const auto text = [](int64_t stride) { return std::to_string(stride); };
    return InvalidArgument("{} has strides [{}], but in the plan it has [{}]",
                           name, Join(given.strides, ",", text),
                           Join(planned.strides, ",", text));
  }
  if (given.size() > 0 &&
      (given.data == nullptr || AlignmentOf(given) < AlignmentOf(planned))) {
    return InvalidArgument(
        "{} is at {}, which is null or not aligned to the plan's {} bytes",
        name, given.data, AlignmentOf(planned));
  }
  return absl::OkStatus();
}

template <class Options>
absl::Status CheckOptions(const Options& given, const Options& planned) {
  absl::Status status;
  ForEachAttribute<Options>([&](const auto& attribute) {
    if (given.*attribute.member != planned.*attribute.member &&
        attribute.name != "inputs")
      status.Update(InvalidArgument("the option {} is not that of the plan",
                                    attribute.name));
  });
  return status;
}

// What a family has beyond its table of tensors and its options.
absl::Status CheckOthers(const LinearArguments&, const LinearArguments&) {
  return absl::OkStatus();
}

absl::Status CheckOthers(const BackwardArguments& given,
                         const BackwardArguments& planned) {
  return given.deterministic == planned.deterministic
             ? absl::OkStatus()
             : InvalidArgument("deterministic is not that of the plan");
}

absl::Status CheckOthers(const FlashArguments& given,
                         const FlashArguments& planned) {
  if (given.sides.size() != planned.sides.size()) {
    return InvalidArgument("there are {} sides, but in the plan there are {}",
                           given.sides.size(), planned.sides.size());
  }
  for (size_t i = 0; i < given.sides.size(); ++i)
    GRAFT_RETURN_IF_ERROR(
        CheckBinding("a side", given.sides[i], planned.sides[i]));
  return absl::OkStatus();
}

absl::Status CheckOthers(const VarlenArguments& given,
                         const VarlenArguments& planned) {
  if (given.kernel != planned.kernel)
    return InvalidArgument("the kernel is not that of the plan");
  const auto in_place = [](const VarlenArguments& a) {
    return !a.out_present_key.present() ||
           (a.out_present_key.data == a.past_key.data &&
            a.out_present_value.data == a.past_value.data);
  };
  if (in_place(given) || !in_place(planned)) return absl::OkStatus();
  return InvalidArgument(
      "the plan appends in place, so out_present_key and out_present_value "
      "must be the past");
}

template <class Arguments>
absl::StatusOr<KernelCall> BindPlanned(const Arguments& given,
                                       const Arguments& planned) {
  for (const auto& [name, tensor] : CallFamily<Arguments>::kTensors)
    GRAFT_RETURN_IF_ERROR(CheckBinding(name, given.*tensor, planned.*tensor));
  GRAFT_RETURN_IF_ERROR(CheckOptions(given.options, planned.options));
  GRAFT_RETURN_IF_ERROR(CheckOthers(given, planned));
  return BindCall(given);
}

}  // namespace

template <class Arguments>
struct AttentionPlan<Arguments>::State {
  Device* device;
  Arguments arguments;
  KernelPlan plan;
};

template <class Arguments>
absl::StatusOr<AttentionPlan<Arguments>> AttentionPlan<Arguments>::Create(
    Device& device, const Arguments& arguments) {
  GRAFT_ASSIGN_OR_RETURN(
      PlannedCall planned,
      In(CallFamily<Arguments>::kName, PlanCall(device, CheckCall(arguments))));
  return AttentionPlan(std::make_shared<const State>(
      State{&device, arguments, std::move(planned.plan)}));
}

template <class Arguments>
const std::string& AttentionPlan<Arguments>::kernel() const {
  return state_->plan.kernel();
}

template <class Arguments>
int64_t AttentionPlan<Arguments>::workspace_bytes() const {
  return state_->plan.workspace_bytes();
}

template <class Arguments>
absl::Status AttentionPlan<Arguments>::Launch(
    const Arguments& arguments, const CallContext& context) const {
  const absl::StatusOr<KernelCall> call =
      BindPlanned(arguments, state_->arguments);
  return In(CallFamily<Arguments>::kName,
            call.ok()
                ? LaunchCall(*state_->device, state_->plan, *call, context)
                : call.status());
}

template class AttentionPlan<FlashArguments>;
template class AttentionPlan<VarlenArguments>;
template class AttentionPlan<LinearArguments>;
template class AttentionPlan<BackwardArguments>;

}  // namespace graft
