#include "graft/runtime/dense_attention.h"

#include "graft/ir/support/status.h"
#include "graft/runtime/calls/direct_call.h"

namespace graft {
namespace {

// An op with its operands, in the op's order.
template <class Op>
struct Operands {
  void Add(std::string_view name, const TensorRef& tensor) {
    names.push_back(name);
    tensors.push_back(tensor);
  }

  absl::StatusOr<std::vector<Type>> CheckedTypes() const {
    std::vector<Type> types;
    types.reserve(tensors.size());
    for (size_t i = 0; i < tensors.size(); ++i) {
      GRAFT_RETURN_IF_ERROR(CheckMemory(names[i], tensors[i]));
      types.push_back(tensors[i].type());
    }
    return types;
  }

  Op op;
  std::vector<std::string_view> names;
  std::vector<TensorRef> tensors;
};

template <class Arguments>
auto QueryKeyValue(const Arguments& a) {
  Operands<decltype(a.options)> operands{a.options, {"query", "key", "value"}};
  // A list in braces would copy each twice.
  operands.tensors.reserve(3);
  for (const TensorRef* tensor : {&a.query, &a.key, &a.value})
    operands.tensors.push_back(*tensor);
  return operands;
}

Operands<Attention> OperandsOf(const FlashArguments& a) {
  Operands<Attention> operands = QueryKeyValue(a);
  operands.op.inputs.clear();
  const auto add = [&](AttentionInput input, const TensorRef& tensor) {
    operands.Add(Name(operands.op.inputs.emplace_back(input)), tensor);
  };
  using enum AttentionInput;
  for (const auto& [input, tensor] : {std::pair(kBias, &a.bias),
                                      {kMask, &a.mask},
                                      {kSinks, &a.sinks},
                                      {kAlibi, &a.alibi},
                                      {kKeyList, &a.key_list}}) {
    if (tensor->present()) add(input, *tensor);
  }
  for (const TensorRef& side : a.sides) add(kSide, side);
  return operands;
}

Operands<Attention> OperandsOf(const BackwardArguments& a) {
  return OperandsOf(FlashArguments{.query = a.query,
                                   .key = a.key,
                                   .value = a.value,
                                   .bias = a.bias,
                                   .mask = a.mask,
                                   .options = a.options});
}

Operands<LinearAttention> OperandsOf(const LinearArguments& a) {
  Operands<LinearAttention> operands = QueryKeyValue(a);
  if (a.options.has_decay()) operands.Add("decay", a.decay);
  if (a.options.has_beta()) operands.Add("beta", a.beta);
  if (a.state.present() || a.normaliser.present()) {
    operands.Add("state", a.state);
    if (!a.options.is_recurrence()) operands.Add("normaliser", a.normaliser);
  }
  return operands;
}

absl::Status CheckRule(const LinearArguments& a) {
  const LinearAttention& op = a.options;
  for (const auto& [name, tensor, needed, allowed] :
       {std::tuple("decay", &a.decay, op.has_decay(), op.has_decay()),
        {"beta", &a.beta, op.has_beta(), op.has_beta()},
        {"normaliser", &a.normaliser, false, !op.is_recurrence()}}) {
    if (tensor->present() ? !allowed : needed) {
      return InvalidArgument("the rule {} takes {} {}", Name(op.update_rule),
                             needed ? "a" : "no", name);
    }
  }
  return absl::OkStatus();
}

absl::Status CheckOutput(std::string_view name, const TensorRef& tensor,
                         const Type& wanted) {
  GRAFT_RETURN_IF_ERROR(CheckMemory(name, tensor));
  return attention::CheckOutput(name, tensor, wanted);
}

// What a forward call and its backward call have in common.
template <class Arguments>
absl::StatusOr<AttentionProblem> CheckAttention(const Arguments& a) {
  const Operands<Attention> operands = OperandsOf(a);
  const Attention& op = operands.op;
  GRAFT_ASSIGN_OR_RETURN(const std::vector<Type> types,
                         operands.CheckedTypes());
  if (!op.offset.is_constant())
    return InvalidArgument("the offset {} is not a number",
                           op.offset.ToString());
  GRAFT_ASSIGN_OR_RETURN(const Type output, op.Infer(types));
  GRAFT_RETURN_IF_ERROR(CheckOutput("output", a.output, output));
  if (a.log_sum_exp.present()) {
    GRAFT_RETURN_IF_ERROR(CheckOutput(
        "log_sum_exp", a.log_sum_exp,
        {DType::kF32, Shape(output.shape.begin(), output.shape.end() - 1)}));
  }
  return DescribeProblem(op, types);
}

template <class Arguments>
attention::Call BindForward(const Arguments& a) {
  const Operands<Attention> operands = OperandsOf(a);
  attention::Call call =
      attention::MakeCall(operands.op, operands.tensors, a.output, {});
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

}  // namespace

KernelCall BindCall(const FlashArguments& a) {
  return {BindForward(a), a.options.kernel};
}

KernelCall BindCall(const LinearArguments& a) {
  return CallOf(a.options, OperandsOf(a).tensors, a.output);
}

KernelCall BindCall(const BackwardArguments& a) {
  using attention::ToStrided;
  return {attention::BackwardCall{BindForward(a), ToStrided(a.output_gradient),
                                  ToStrided(a.query_gradient),
                                  ToStrided(a.key_gradient),
                                  ToStrided(a.value_gradient)},
          a.options.kernel};
}

absl::StatusOr<CheckedCall> CheckCall(const FlashArguments& a) {
  GRAFT_ASSIGN_OR_RETURN(AttentionProblem problem, CheckAttention(a));
  return CheckedCall{BindCall(a), std::move(problem)};
}

absl::StatusOr<CheckedCall> CheckCall(const LinearArguments& a) {
  GRAFT_RETURN_IF_ERROR(CheckRule(a));
  GRAFT_ASSIGN_OR_RETURN(const std::vector<Type> types,
                         OperandsOf(a).CheckedTypes());
  GRAFT_ASSIGN_OR_RETURN(const std::vector<Type> results,
                         a.options.Infer(types));
  GRAFT_RETURN_IF_ERROR(CheckOutput("output", a.output, results[0]));
  return CheckedCall{BindCall(a), DescribeProblem(a.options, types)};
}

absl::StatusOr<CheckedCall> CheckCall(const BackwardArguments& a) {
  GRAFT_ASSIGN_OR_RETURN(AttentionProblem problem, CheckAttention(a));
  GRAFT_RETURN_IF_ERROR(CheckGradients(a));
  if (a.options.empty_row != EmptyRow::kZero)
    return InvalidArgument("empty_row is {}; gradients need {}",
                           Name(a.options.empty_row), Name(EmptyRow::kZero));
  if (a.mask.present() && a.options.mask_fill != Attention{}.mask_fill)
    return InvalidArgument("mask_fill is {}; gradients need -inf",
                           a.options.mask_fill);
  problem.kind = AttentionKind::kBackward;
  if (a.deterministic) problem.features.insert(Feature::kDeterministic);
  if (!a.log_sum_exp.present()) problem.features.insert(Feature::kNoLogSumExp);
  return CheckedCall{BindCall(a), std::move(problem)};
}

absl::StatusOr<int64_t> WorkspaceBytes(const Device& device,
                                       const FlashArguments& arguments) {
  return PlannedWorkspace(device, arguments);
}

absl::StatusOr<int64_t> WorkspaceBytes(const Device& device,
                                       const LinearArguments& arguments) {
  return PlannedWorkspace(device, arguments);
}

absl::StatusOr<int64_t> WorkspaceBytes(const Device& device,
                                       const BackwardArguments& arguments) {
  return PlannedWorkspace(device, arguments);
}

absl::Status Attend(Device& device, const FlashArguments& arguments,
                    const CallContext& context) {
  return CallOnce(device, arguments, context);
}

absl::Status Attend(Device& device, const LinearArguments& arguments,
                    const CallContext& context) {
  return CallOnce(device, arguments, context);
}

absl::Status AttendBackward(Device& device, const BackwardArguments& arguments,
                            const CallContext& context) {
  return CallOnce(device, arguments, context);
}

}  // namespace graft
