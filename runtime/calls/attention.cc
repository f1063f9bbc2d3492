#include "graft/runtime/attention.h"

#include "graft/ir/support/status.h"
#include "graft/runtime/calls/direct_call.h"

namespace graft {
namespace {

using Packed = CallFamily<VarlenArguments>;

constexpr size_t kFixedOperands = 3;
constexpr size_t kAllOperands =
    kFixedOperands + EnumNames(VarlenInput{}).size();

struct PackedOperands {
  explicit PackedOperands(const VarlenArguments& a) : op{.options = a.options} {
    for (size_t i = 0; i < kAllOperands; ++i) {
      const TensorRef& tensor = a.*Packed::kTensors[i].tensor;
      if (i >= kFixedOperands) {
        if (!tensor.present()) continue;
        op.inputs.push_back(static_cast<VarlenInput>(i - kFixedOperands));
      }
      tensors.push_back(tensor);
    }
  }

  VarlenAttention op;
  std::vector<TensorRef> tensors;
};

struct Norm {
  TensorRef input;
  TensorRef gain;
  TensorRef output;
};

// With the tensors as [tokens, heads, d].
absl::StatusOr<Norm> CheckNorm(std::string_view name, Norm norm) {
  GRAFT_RETURN_IF_ERROR(CheckMemory(name, norm.input));
  GRAFT_RETURN_IF_ERROR(
      CheckMemory(fmt::format("the gain of {}", name), norm.gain));
  GRAFT_RETURN_IF_ERROR(CheckMemory(fmt::format("out_{}", name), norm.output));
  const auto is_real = [](const TensorRef& tensor) {
    return tensor.dtype == DType::kF32 || IsHalf(tensor.dtype);
  };
  const int64_t width = norm.gain.size();
  const Extents& shape = norm.input.shape;
  if (!is_real(norm.input) || !is_real(norm.gain) || norm.gain.rank() != 1 ||
      width == 0 || norm.output.type() != norm.input.type() ||
      !(shape.size() == 3 ? shape[2] == width
                          : shape.size() == 2 && shape[1] % width == 0)) {
    return InvalidArgument(
        "{} {}, its gain {} and its output {} are not floats of shapes "
        "[tokens,heads,d] or [tokens,heads*d], [d], and the first again",
        name, norm.input.type().ToString(), norm.gain.type().ToString(),
        norm.output.type().ToString());
  }
  for (TensorRef* tensor : {&norm.input, &norm.output}) {
    if (tensor->rank() == 3) continue;
    tensor->shape = {tensor->shape[0], tensor->shape[1] / width, width};
    tensor->strides = {tensor->strides[0], tensor->strides[1] * width,
                       tensor->strides[1]};
  }
  return norm;
}

}  // namespace

absl::StatusOr<KernelCall> BindCall(const VarlenArguments& a) {
  const PackedOperands operands(a);
  GRAFT_ASSIGN_OR_RETURN(
      attention::VarlenCall packed,
      attention::MakeVarlenCall(
          operands.op, operands.tensors,
          {a.output, a.log_sum_exp, a.out_present_key, a.out_present_value}));
  return KernelCall{std::move(packed), a.kernel};
}

absl::StatusOr<CheckedCall> CheckCall(const VarlenArguments& a) {
  for (size_t i = 0; i < Packed::kTensors.size(); ++i) {
    const auto& [name, tensor] = Packed::kTensors[i];
    if (i < kFixedOperands || (a.*tensor).present())
      GRAFT_RETURN_IF_ERROR(CheckMemory(name, a.*tensor));
  }
  GRAFT_ASSIGN_OR_RETURN(KernelCall call, BindCall(a));
  const PackedOperands operands(a);
  std::vector<Type> types;
  types.reserve(operands.tensors.size());
  for (const TensorRef& tensor : operands.tensors)
    types.push_back(tensor.type());
  return CheckedCall{std::move(call), DescribeProblem(operands.op, types)};
}

absl::StatusOr<int64_t> VarlenWorkspaceBytes(const Device& device,
                                             const VarlenArguments& arguments) {
  return PlannedWorkspace(device, arguments);
}

absl::Status GroupQueryAttentionVarlen(Device& device,
                                       const VarlenArguments& arguments,
                                       const CallContext& context) {
  return CallOnce(device, arguments, context);
}

absl::Status AttentionOverCache(Device& device,
                                const VarlenArguments& arguments,
                                const CallContext& context) {
  constexpr std::string_view kName = "attention_over_cache";
  if (arguments.key.present() || arguments.value.present())
    return In(kName, InvalidArgument("takes no key and value"));
  return CallOnce(device, arguments, context, kName);
}

absl::Status ReadVarlenStatus(Device& device, const CallContext& context) {
  GRAFT_RETURN_IF_ERROR(
      In(Packed::kName, CheckWorkspace(context, sizeof(attention::Fault))));
  return In(Packed::kName,
            device.ReadStatus(context.workspace, context.stream));
}

absl::Status QkRmsNorm(Device& device, const QkNormArguments& a,
                       Stream stream) {
  if (!(a.epsilon >= 0))
    return InvalidArgument("qk_rms_norm: epsilon {} is not zero or more",
                           a.epsilon);
  GRAFT_ASSIGN_OR_RETURN(
      const Norm query,
      In("qk_rms_norm",
         CheckNorm("query", {a.query, a.q_norm_gain, a.out_query})));
  GRAFT_ASSIGN_OR_RETURN(
      const Norm key,
      In("qk_rms_norm", CheckNorm("key", {a.key, a.k_norm_gain, a.out_key})));
  for (const Norm* norm : {&query, &key})
    GRAFT_RETURN_IF_ERROR(device.RmsNorm(norm->input, norm->gain, a.epsilon,
                                         norm->output, stream));
  return absl::OkStatus();
}

}  // namespace graft
