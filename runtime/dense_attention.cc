#include "graft/runtime/dense_attention.h"

#include "graft/ir/support/status.h"
#include "graft/runtime/direct_call.h"

namespace graft {
namespace {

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

absl::StatusOr<attention::Call> MakeCall(const Device& device,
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
  GRAFT_RETURN_IF_ERROR(operands.status);
  if (!op.offset.is_constant())
    return InvalidArgument("the offset {} is not a number",
                           op.offset.ToString());
  GRAFT_ASSIGN_OR_RETURN(const Type output, op.Infer(operands.types));
  GRAFT_RETURN_IF_ERROR(CheckOutput("output", a.output, output));
  GRAFT_ASSIGN_OR_RETURN(
      op.kernel,
      SelectKernel(DescribeProblem(op, operands.types), device, op.kernel));
  attention::Call call =
      attention::MakeCall(op, operands.tensors, a.output, {});
  if (a.log_sum_exp.present()) {
    GRAFT_RETURN_IF_ERROR(CheckOutput(
        "log_sum_exp", a.log_sum_exp,
        {DType::kF32, Shape(output.shape.begin(), output.shape.end() - 1)}));
    call.params.log_sum_exp = attention::ToStrided(a.log_sum_exp);
  }
  return call;
}

absl::StatusOr<attention::LinearCall> MakeCall(const Device& device,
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

template <class Arguments>
absl::StatusOr<int64_t> Measure(const Device& device,
                                const Arguments& arguments) {
  GRAFT_ASSIGN_OR_RETURN(const auto call, MakeCall(device, arguments));
  return device.WorkspaceBytes(call);
}

template <class Arguments>
absl::Status Queue(Device& device, const Arguments& arguments,
                   const CallContext& context) {
  GRAFT_ASSIGN_OR_RETURN(const auto call, MakeCall(device, arguments));
  if (const int64_t needed = device.WorkspaceBytes(call); needed > 0)
    GRAFT_RETURN_IF_ERROR(CheckWorkspace(context, needed));
  return device.Attend(call, context.workspace, context.stream);
}

}  // namespace

absl::StatusOr<int64_t> WorkspaceBytes(const Device& device,
                                       const FlashArguments& arguments) {
  return In(Attention::kName, Measure(device, arguments));
}

absl::StatusOr<int64_t> WorkspaceBytes(const Device& device,
                                       const LinearArguments& arguments) {
  return In(LinearAttention::kName, Measure(device, arguments));
}

absl::Status Attend(Device& device, const FlashArguments& arguments,
                    const CallContext& context) {
  return In(Attention::kName, Queue(device, arguments, context));
}

absl::Status Attend(Device& device, const LinearArguments& arguments,
                    const CallContext& context) {
  return In(LinearAttention::kName, Queue(device, arguments, context));
}

}  // namespace graft
