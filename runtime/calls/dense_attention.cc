#include "graft/runtime/dense_attention.h"

#include "graft/ir/support/status.h"
#include "graft/runtime/calls/direct_call.h"

namespace graft {
namespace {

constexpr std::string_view kBackward = "attention backward";

class Operands {
 public:
  void Add(std::string_view name, const TensorRef& tensor) {
    status.Update(CheckMemory(name, tensor));
    tensors.push_back(tensor);
    types.push_back(tensor.type());
  }

  std::vector<TensorRef> tensors;
  std::vector<Type> types;
  absl::Status status;
};

absl::Status CheckOutput(std::string_view name, const TensorRef& tensor,
                         const Type& wanted) {
  GRAFT_RETURN_IF_ERROR(CheckMemory(name, tensor));
  return attention::CheckOutput(name, tensor, wanted);
}

template <class Arguments>
Operands QueryKeyValue(const Arguments& a) {
  Operands operands;
  operands.Add("query", a.query);
  operands.Add("key", a.key);
  operands.Add("value", a.value);
  return operands;
}

// What a forward call and its backward call have in common.
template <class Arguments>
absl::Status CheckAttention(const Attention& op, const Operands& operands,
                            const Arguments& a) {
  GRAFT_RETURN_IF_ERROR(operands.status);
  if (!op.offset.is_constant())
    return InvalidArgument("the offset {} is not a number",
                           op.offset.ToString());
  GRAFT_ASSIGN_OR_RETURN(const Type output, op.Infer(operands.types));
  GRAFT_RETURN_IF_ERROR(CheckOutput("output", a.output, output));
  if (!a.log_sum_exp.present()) return absl::OkStatus();
  return CheckOutput(
      "log_sum_exp", a.log_sum_exp,
      {DType::kF32, Shape(output.shape.begin(), output.shape.end() - 1)});
}

template <class Arguments>
attention::Call CheckedCall(const Attention& op, const Operands& operands,
                            const Arguments& a) {
  attention::Call call =
      attention::MakeCall(op, operands.tensors, a.output, {});
  call.params.log_sum_exp = attention::ToStrided(a.log_sum_exp);
  return call;
}

absl::Status CheckGradients(const BackwardArguments& a) {
  GRAFT_RETURN_IF_ERROR(
      CheckOutput("output_gradient", a.output_gradient, a.output.type()));
  for (const auto& [name, gradient, tensor] :
       {std::tuple("query_gradient", &a.query_gradient, &a.query),
        {"key_gradient", &a.key_gradient, &a.key},
        {"value_gradient", &a.value_gradient, &a.value}}) {
    GRAFT_RETURN_IF_ERROR(CheckOutput(name, *gradient, tensor->type()));
    // The layout of a broadcast input is an easy one to copy by mistake.
    for (int axis = 0; gradient->size() > 0 && axis < gradient->rank();
         ++axis) {
      if (gradient->strides[axis] == 0 && gradient->shape[axis] > 1)
        return InvalidArgument("{} has stride 0 on axis {}, of extent {}", name,
                               axis, gradient->shape[axis]);
    }
  }
  return absl::OkStatus();
}

template <class Arguments>
absl::StatusOr<int64_t> Measure(const Device& device,
                                const Arguments& arguments) {
  GRAFT_ASSIGN_OR_RETURN(const auto call, MakeCall(device.info(), arguments));
  return device.WorkspaceBytes(call);
}

template <class Arguments>
absl::Status Queue(Device& device, const Arguments& arguments,
                   const CallContext& context) {
  GRAFT_ASSIGN_OR_RETURN(const auto call, MakeCall(device.info(), arguments));
  if (const int64_t needed = device.WorkspaceBytes(call); needed > 0)
    GRAFT_RETURN_IF_ERROR(CheckWorkspace(context, needed));
  return device.Attend(call, context.workspace, context.stream);
}

}  // namespace

absl::StatusOr<attention::Call> MakeCall(const DeviceInfo& device,
                                         const FlashArguments& a) {
  Operands operands = QueryKeyValue(a);
  Attention op = a.options;
  op.inputs.clear();
  const auto add = [&](AttentionInput input, const TensorRef& tensor) {
    operands.Add(Name(op.inputs.emplace_back(input)), tensor);
  };
  using enum AttentionInput;
  for (const auto& [input, tensor] : {std::pair(kBias, &a.bias),
                                      {kMask, &a.mask},
                                      {kSinks, &a.sinks},
                                      {kAlibi, &a.alibi}}) {
    if (tensor->present()) add(input, *tensor);
  }
  for (const TensorRef& side : a.sides) add(kSide, side);
  GRAFT_RETURN_IF_ERROR(CheckAttention(op, operands, a));
  GRAFT_ASSIGN_OR_RETURN(
      op.kernel,
      SelectKernel(DescribeProblem(op, operands.types), device, op.kernel));
  return CheckedCall(op, operands, a);
}

absl::StatusOr<attention::LinearCall> MakeCall(const DeviceInfo& device,
                                               const LinearArguments& a) {
  Operands operands = QueryKeyValue(a);
  if (a.state.present() || a.normaliser.present()) {
    operands.Add("state", a.state);
    operands.Add("normaliser", a.normaliser);
  }
  GRAFT_RETURN_IF_ERROR(operands.status);
  LinearAttention op = a.options;
  GRAFT_ASSIGN_OR_RETURN(const std::vector<Type> results,
                         op.Infer(operands.types));
  GRAFT_RETURN_IF_ERROR(CheckOutput("output", a.output, results[0]));
  GRAFT_ASSIGN_OR_RETURN(
      op.kernel,
      SelectKernel(DescribeProblem(op, operands.types), device, op.kernel));
  return attention::MakeCall(op, operands.tensors, a.output);
}

absl::StatusOr<attention::BackwardCall> MakeCall(const DeviceInfo& device,
                                                 const BackwardArguments& a) {
  const Operands operands = QueryKeyValue(a);
  Attention op = a.options;
  op.inputs.clear();
  GRAFT_RETURN_IF_ERROR(CheckAttention(op, operands, a));
  GRAFT_RETURN_IF_ERROR(CheckGradients(a));
  if (op.empty_row != EmptyRow::kZero)
    return InvalidArgument("empty_row is {}; gradients need {}",
                           Name(op.empty_row), Name(EmptyRow::kZero));
  AttentionProblem problem = DescribeProblem(op, operands.types);
  problem.kind = AttentionKind::kBackward;
  if (a.deterministic) problem.features.insert(Feature::kDeterministic);
  if (!a.log_sum_exp.present()) problem.features.insert(Feature::kNoLogSumExp);
  GRAFT_ASSIGN_OR_RETURN(op.kernel, SelectKernel(problem, device, op.kernel));
  using attention::ToStrided;
  return attention::BackwardCall{
      CheckedCall(op, operands, a), ToStrided(a.output_gradient),
      ToStrided(a.query_gradient), ToStrided(a.key_gradient),
      ToStrided(a.value_gradient)};
}

absl::StatusOr<int64_t> WorkspaceBytes(const Device& device,
                                       const FlashArguments& arguments) {
  return In(Attention::kName, Measure(device, arguments));
}

absl::StatusOr<int64_t> WorkspaceBytes(const Device& device,
                                       const LinearArguments& arguments) {
  return In(LinearAttention::kName, Measure(device, arguments));
}

absl::StatusOr<int64_t> WorkspaceBytes(const Device& device,
                                       const BackwardArguments& arguments) {
  return In(kBackward, Measure(device, arguments));
}

absl::Status Attend(Device& device, const FlashArguments& arguments,
                    const CallContext& context) {
  return In(Attention::kName, Queue(device, arguments, context));
}

absl::Status Attend(Device& device, const LinearArguments& arguments,
                    const CallContext& context) {
  return In(LinearAttention::kName, Queue(device, arguments, context));
}

absl::Status AttendBackward(Device& device, const BackwardArguments& arguments,
                            const CallContext& context) {
  return In(kBackward, Queue(device, arguments, context));
}

}  // namespace graft
