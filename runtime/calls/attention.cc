#include "graft/runtime/attention.h"

#include "graft/ir/support/status.h"
#include "graft/runtime/calls/direct_call.h"

namespace graft {
namespace {

constexpr std::string_view kVarlen = "group_query_attention_varlen";

// In the order of VarlenInput.
constexpr std::array kOptionalInputs = {&VarlenArguments::key,
                                        &VarlenArguments::value,
                                        &VarlenArguments::past_key,
                                        &VarlenArguments::past_value,
                                        &VarlenArguments::kvcache_start,
                                        &VarlenArguments::slot_ids,
                                        &VarlenArguments::rope_cos,
                                        &VarlenArguments::rope_sin,
                                        &VarlenArguments::position_ids,
                                        &VarlenArguments::q_norm_gain,
                                        &VarlenArguments::k_norm_gain,
                                        &VarlenArguments::attn_mask,
                                        &VarlenArguments::head_sink,
                                        &VarlenArguments::kept_prefix,
                                        &VarlenArguments::k_scale,
                                        &VarlenArguments::v_scale,
                                        &VarlenArguments::kv_position_offset};
static_assert(kOptionalInputs.size() == EnumNames(VarlenInput{}).size());

absl::StatusOr<attention::VarlenCall> MakeCall(const Device& device,
                                               const VarlenArguments& a) {
  VarlenAttention op{.options = a.options};
  std::vector<TensorRef> operands = {a.query, a.cu_seqlens_q, a.cu_seqlens_k};
  for (const auto& [name, tensor] : {std::pair("query", &a.query),
                                     {"cu_seqlens_q", &a.cu_seqlens_q},
                                     {"cu_seqlens_k", &a.cu_seqlens_k}}) {
    GRAFT_RETURN_IF_ERROR(CheckMemory(name, *tensor));
  }
  for (size_t i = 0; i < kOptionalInputs.size(); ++i) {
    if (!(a.*kOptionalInputs[i]).present()) continue;
    GRAFT_RETURN_IF_ERROR(
        CheckMemory(Name(op.inputs.emplace_back(static_cast<VarlenInput>(i))),
                    operands.emplace_back(a.*kOptionalInputs[i])));
  }
  for (const auto& [name, tensor] :
       {std::pair("output", &a.output),
        {"log_sum_exp", &a.log_sum_exp},
        {"out_present_key", &a.out_present_key},
        {"out_present_value", &a.out_present_value}}) {
    if (tensor->present()) GRAFT_RETURN_IF_ERROR(CheckMemory(name, *tensor));
  }
  GRAFT_ASSIGN_OR_RETURN(
      attention::VarlenCall packed,
      attention::MakeVarlenCall(
          op, operands,
          {a.output, a.log_sum_exp, a.out_present_key, a.out_present_value}));
  std::vector<Type> types;
  types.reserve(operands.size());
  for (const TensorRef& operand : operands) types.push_back(operand.type());
  GRAFT_ASSIGN_OR_RETURN(
      packed.call.kernel,
      SelectKernel(DescribeProblem(op, types), device.info(), a.kernel));
  return packed;
}

absl::Status Attend(Device& device, const VarlenArguments& arguments,
                    const CallContext& context) {
  GRAFT_ASSIGN_OR_RETURN(const attention::VarlenCall packed,
                         MakeCall(device, arguments));
  GRAFT_RETURN_IF_ERROR(CheckWorkspace(context, device.WorkspaceBytes(packed)));
  GRAFT_RETURN_IF_ERROR(
      device.AttendPacked(packed, context.workspace, context.stream));
  return context.index_errors == IndexErrors::kReturned
             ? device.ReadStatus(context.workspace, context.stream)
             : absl::OkStatus();
}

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

absl::StatusOr<int64_t> VarlenWorkspaceBytes(const Device& device,
                                             const VarlenArguments& arguments) {
  GRAFT_ASSIGN_OR_RETURN(const attention::VarlenCall packed,
                         In(kVarlen, MakeCall(device, arguments)));
  return device.WorkspaceBytes(packed);
}

absl::Status GroupQueryAttentionVarlen(Device& device,
                                       const VarlenArguments& arguments,
                                       const CallContext& context) {
  return In(kVarlen, Attend(device, arguments, context));
}

absl::Status AttentionOverCache(Device& device,
                                const VarlenArguments& arguments,
                                const CallContext& context) {
  const bool appends = arguments.key.present() || arguments.value.present();
  return In("attention_over_cache",
            appends ? InvalidArgument("takes no key and value")
                    : Attend(device, arguments, context));
}

absl::Status ReadVarlenStatus(Device& device, const CallContext& context) {
  GRAFT_RETURN_IF_ERROR(
      In(kVarlen, CheckWorkspace(context, sizeof(attention::Fault))));
  return In(kVarlen, device.ReadStatus(context.workspace, context.stream));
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
