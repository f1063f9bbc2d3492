// The direct kernels, and their plans.
#include <cmath>
#include <variant>

#include "graft/ir/support/text.h"
#include "graft/runtime/attention_plan.h"
#include "graft/runtime/c/arguments.h"
#include "graft/runtime/c/errors.h"
#include "graft/runtime/c/tensors.h"
#include "graft/runtime/calls/managed_call.h"

struct graft_plan {  // NOLINT(readability-identifier-naming)
  graft::Device* device;
  std::variant<graft::AttentionPlan<graft::FlashArguments>,
               graft::AttentionPlan<graft::BackwardArguments>,
               graft::AttentionPlan<graft::LinearArguments>,
               graft::AttentionPlan<graft::VarlenArguments>>
      of;
};

namespace graft::c {
namespace {

// A call as the library takes it.
template <class Arguments>
struct ReadCall {
  Device* device;
  Arguments arguments;
  IndexErrors index_errors = IndexErrors::kReturned;
};

// Reads the tensors of one call. The first error sticks.
class CallTensors {
 public:
  TensorRef View(std::string_view name, const DLTensor* tensor) {
    if (tensor == nullptr) return {};
    absl::StatusOr<TensorRef> view = Read(*tensor);
    if (view.ok()) return *std::move(view);
    status_.Update(In(name, view.status()));
    return {};
  }

  // Where they all are.
  absl::StatusOr<Device*> device() const {
    GRAFT_RETURN_IF_ERROR(status_);
    if (!place_) return InvalidArgument("query is missing");
    return SharedDevice(place_->first, place_->second);
  }

 private:
  using Place = std::pair<Backend, int>;

  static std::string ToString(Place place) {
    return place.first == Backend::kCpu ? "the CPU"
                                        : fmt::format("cuda:{}", place.second);
  }

  absl::StatusOr<TensorRef> Read(const DLTensor& tensor) {
    GRAFT_ASSIGN_OR_RETURN(const Backend backend, BackendOf(tensor.device));
    const Place place(backend,
                      backend == Backend::kCpu ? 0 : tensor.device.device_id);
    if (place_.value_or(place) != place)
      return InvalidArgument("it is on {}, but the tensors before it are on {}",
                             ToString(place), ToString(*place_));
    place_ = place;
    return ViewOf(tensor);
  }

  std::optional<Place> place_;
  absl::Status status_;
};

template <class Struct>
absl::StatusOr<Struct> ReadRequired(const char* name, const Struct* given) {
  GRAFT_RETURN_IF_ERROR(NotNull({{name, given}}));
  return ReadSized(name, given);
}

template <class T>
std::optional<T> UnlessZero(T value) {
  return value != 0 ? std::optional(value) : std::nullopt;
}

double ScaleFor(const TensorRef& query, double given) {
  const int64_t width = query.shape.empty() ? 0 : query.shape.back();
  return UnlessZero(given).value_or(1 / std::sqrt(std::max<int64_t>(width, 1)));
}

FlashArguments ReadFlash(const graft_attention_args& a, CallTensors& t) {
  FlashArguments call{.query = t.View("query", a.query),
                      .key = t.View("key", a.key),
                      .value = t.View("value", a.value),
                      .bias = t.View("bias", a.bias),
                      .mask = t.View("mask", a.mask),
                      .sinks = t.View("sinks", a.sinks),
                      .alibi = t.View("alibi", a.alibi),
                      .output = t.View("output", a.output),
                      .log_sum_exp = t.View("log_sum_exp", a.log_sum_exp),
                      .options = {.softcap = a.softcap,
                                  .causal = a.causal != 0,
                                  .window = a.window,
                                  .kernel = TextOr(a.kernel),
                                  .latent = a.latent != 0},
                      .key_list = t.View("key_list", a.key_list)};
  call.options.scale = ScaleFor(call.query, a.scale);
  return call;
}

absl::StatusOr<ReadCall<FlashArguments>> CallOf(
    const graft_attention_args* args) {
  GRAFT_ASSIGN_OR_RETURN(const auto a, ReadRequired("args", args));
  CallTensors t;
  FlashArguments call = ReadFlash(a, t);
  GRAFT_ASSIGN_OR_RETURN(Device* const device, t.device());
  return ReadCall<FlashArguments>{device, std::move(call)};
}

absl::StatusOr<ReadCall<BackwardArguments>> CallOf(
    const graft_attention_args* forward, const graft_backward_args* args) {
  GRAFT_ASSIGN_OR_RETURN(const auto f, ReadRequired("forward", forward));
  GRAFT_ASSIGN_OR_RETURN(const auto a, ReadRequired("args", args));
  if (f.sinks != nullptr || f.alibi != nullptr)
    return Unimplemented("gradients take no sinks or alibi");
  if (f.key_list != nullptr) return Unimplemented("gradients take no key_list");
  CallTensors t;
  const FlashArguments flash = ReadFlash(f, t);
  BackwardArguments call{
      .query = flash.query,
      .key = flash.key,
      .value = flash.value,
      .output = flash.output,
      .log_sum_exp = flash.log_sum_exp,
      .output_gradient = t.View("output_gradient", a.output_gradient),
      .query_gradient = t.View("query_gradient", a.query_gradient),
      .key_gradient = t.View("key_gradient", a.key_gradient),
      .value_gradient = t.View("value_gradient", a.value_gradient),
      .options = flash.options,
      .deterministic = a.nondeterministic == 0,
      .bias = flash.bias,
      .mask = flash.mask};
  call.options.kernel = TextOr(a.kernel);
  GRAFT_ASSIGN_OR_RETURN(Device* const device, t.device());
  return ReadCall<BackwardArguments>{device, std::move(call)};
}

absl::StatusOr<ReadCall<LinearArguments>> CallOf(
    const graft_linear_args* args) {
  GRAFT_ASSIGN_OR_RETURN(const auto a, ReadRequired("args", args));
  CallTensors t;
  LinearArguments call{
      .query = t.View("query", a.query),
      .key = t.View("key", a.key),
      .value = t.View("value", a.value),
      .state = t.View("state", a.state),
      .normaliser = t.View("normaliser", a.normaliser),
      .output = t.View("output", a.output),
      .options = {.causal = a.causal != 0, .kernel = TextOr(a.kernel)},
      .decay = t.View("decay", a.decay),
      .beta = t.View("beta", a.beta)};
  if (a.update_rule != nullptr) {
    const std::optional<UpdateRule> rule =
        EnumFromName<UpdateRule>(a.update_rule);
    if (!rule) {
      return InvalidArgument("update_rule '{}' is none of {}", a.update_rule,
                             Join(EnumNames(UpdateRule{}), ", "));
    }
    call.options.update_rule = *rule;
  }
  if (call.options.is_recurrence() || a.scale != 0)
    call.options.scale = ScaleFor(call.query, a.scale);
  GRAFT_ASSIGN_OR_RETURN(Device* const device, t.device());
  return ReadCall<LinearArguments>{device, std::move(call)};
}

VarlenOptions ReadVarlenOptions(const graft_varlen_args& a) {
  VarlenOptions options{.is_causal = a.causal != 0,
                        .q_scale = UnlessZero(a.scale),
                        .softcap = a.softcap,
                        .sliding_window = a.window,
                        .rotary_mode = a.rotary_interleaved != 0
                                           ? RotaryMode::kInterleaved
                                           : RotaryMode::kHalfSplit,
                        .max_seqlen_q = UnlessZero(a.max_seqlen_q),
                        .max_seqlen_k = UnlessZero(a.max_seqlen_k),
                        .batch_invariant = a.batch_invariant != 0};
  if (a.q_norm_gain != nullptr || a.k_norm_gain != nullptr)
    options.qk_norm_eps = a.qk_norm_eps;
  return options;
}

absl::StatusOr<ReadCall<VarlenArguments>> CallOf(
    const graft_varlen_args* args) {
  GRAFT_ASSIGN_OR_RETURN(const auto a, ReadRequired("args", args));
  CallTensors t;
  VarlenArguments call{
      .query = t.View("query", a.query),
      .key = t.View("key", a.key),
      .value = t.View("value", a.value),
      .cu_seqlens_q = t.View("cu_seqlens_q", a.cu_seqlens_q),
      .cu_seqlens_k = t.View("cu_seqlens_k", a.cu_seqlens_k),
      .past_key = t.View("past_key", a.past_key),
      .past_value = t.View("past_value", a.past_value),
      .kvcache_start = t.View("kvcache_start", a.kvcache_start),
      .slot_ids = t.View("slot_ids", a.slot_ids),
      .rope_cos = t.View("rope_cos", a.rope_cos),
      .rope_sin = t.View("rope_sin", a.rope_sin),
      .position_ids = t.View("position_ids", a.position_ids),
      .q_norm_gain = t.View("q_norm_gain", a.q_norm_gain),
      .k_norm_gain = t.View("k_norm_gain", a.k_norm_gain),
      .attn_mask = t.View("attn_mask", a.attn_mask),
      .head_sink = t.View("head_sink", a.head_sink),
      .kept_prefix = t.View("kept_prefix", a.kept_prefix),
      .k_scale = t.View("k_scale", a.k_scale),
      .v_scale = t.View("v_scale", a.v_scale),
      .kv_position_offset = t.View("kv_position_offset", a.kv_position_offset),
      .output = t.View("output", a.output),
      .log_sum_exp = t.View("log_sum_exp", a.log_sum_exp),
      .options = ReadVarlenOptions(a),
      .kernel = TextOr(a.kernel)};
  if (call.key.present()) {
    call.out_present_key = call.past_key;
    call.out_present_value = call.past_value;
  }
  GRAFT_ASSIGN_OR_RETURN(Device* const device, t.device());
  return ReadCall<VarlenArguments>{
      device, std::move(call),
      a.asynchronous != 0 ? IndexErrors::kDeferred : IndexErrors::kReturned};
}

absl::StatusOr<CallContext> ReadContext(const graft_plan* plan,
                                        const graft_launch* launch) {
  GRAFT_RETURN_IF_ERROR(NotNull({{"plan", plan}}));
  GRAFT_ASSIGN_OR_RETURN(const auto l, ReadRequired("launch", launch));
  return CallContext{
      l.stream, l.workspace,
      static_cast<int64_t>(std::min<size_t>(l.workspace_bytes, INT64_MAX))};
}

template <class Arguments>
absl::StatusOr<const AttentionPlan<Arguments>*> PlanOf(const graft_plan& plan) {
  const auto* own = std::get_if<AttentionPlan<Arguments>>(&plan.of);
  if (own == nullptr)
    return InvalidArgument("the plan is for another kind of call");
  return own;
}

template <class... Structs>
graft_status CallOnce(void* stream, const Structs*... structs) {
  return Guard([&]() -> absl::Status {
    GRAFT_ASSIGN_OR_RETURN(const auto call, CallOf(structs...));
    return ManagedCall(*call.device, call.arguments, stream, call.index_errors);
  });
}

template <class... Structs>
graft_status MakePlan(graft_plan** plan, const Structs*... structs) {
  return Guard([&]() -> absl::Status {
    GRAFT_RETURN_IF_ERROR(ClearOutput("plan", plan));
    GRAFT_ASSIGN_OR_RETURN(const auto call, CallOf(structs...));
    GRAFT_ASSIGN_OR_RETURN(auto made,
                           PlanAttention(*call.device, call.arguments));
    *plan = new graft_plan{call.device, std::move(made)};
    return absl::OkStatus();
  });
}

template <class... Structs>
graft_status LaunchPlan(const graft_plan* plan, const graft_launch* launch,
                        const Structs*... structs) {
  return Guard([&]() -> absl::Status {
    GRAFT_ASSIGN_OR_RETURN(CallContext context, ReadContext(plan, launch));
    GRAFT_ASSIGN_OR_RETURN(const auto call, CallOf(structs...));
    GRAFT_ASSIGN_OR_RETURN(const auto* own,
                           PlanOf<decltype(call.arguments)>(*plan));
    if (call.device != plan->device) {
      return InvalidArgument("the tensors are on {}, but the plan is for {}",
                             Describe(*call.device).ToString(),
                             Describe(*plan->device).ToString());
    }
    context.index_errors = call.index_errors;
    return own->Launch(call.arguments, context);
  });
}

absl::Status ReadPlanStatus(const graft_plan* plan,
                            const graft_launch* launch) {
  GRAFT_ASSIGN_OR_RETURN(const CallContext context, ReadContext(plan, launch));
  GRAFT_ASSIGN_OR_RETURN(const auto* own, PlanOf<VarlenArguments>(*plan));
  if (context.workspace_bytes < own->workspace_bytes())
    return InvalidArgument("the workspace is smaller than the plan's");
  return ReadVarlenStatus(*plan->device, context);
}

}  // namespace
}  // namespace graft::c

graft_status graft_attention(const graft_attention_args* args, void* stream) {
  return graft::c::CallOnce(stream, args);
}

graft_status graft_attention_plan(const graft_attention_args* args,
                                  graft_plan** plan) {
  return graft::c::MakePlan(plan, args);
}

graft_status graft_attention_launch(const graft_plan* plan,
                                    const graft_attention_args* args,
                                    const graft_launch* launch) {
  return graft::c::LaunchPlan(plan, launch, args);
}

graft_status graft_attention_backward(const graft_attention_args* forward,
                                      const graft_backward_args* args,
                                      void* stream) {
  return graft::c::CallOnce(stream, forward, args);
}

graft_status graft_attention_backward_plan(const graft_attention_args* forward,
                                           const graft_backward_args* args,
                                           graft_plan** plan) {
  return graft::c::MakePlan(plan, forward, args);
}

graft_status graft_attention_backward_launch(
    const graft_plan* plan, const graft_attention_args* forward,
    const graft_backward_args* args, const graft_launch* launch) {
  return graft::c::LaunchPlan(plan, launch, forward, args);
}

graft_status graft_linear_attention(const graft_linear_args* args,
                                    void* stream) {
  return graft::c::CallOnce(stream, args);
}

graft_status graft_linear_attention_plan(const graft_linear_args* args,
                                         graft_plan** plan) {
  return graft::c::MakePlan(plan, args);
}

graft_status graft_linear_attention_launch(const graft_plan* plan,
                                           const graft_linear_args* args,
                                           const graft_launch* launch) {
  return graft::c::LaunchPlan(plan, launch, args);
}

graft_status graft_varlen_attention(const graft_varlen_args* args,
                                    void* stream) {
  return graft::c::CallOnce(stream, args);
}

graft_status graft_varlen_attention_plan(const graft_varlen_args* args,
                                         graft_plan** plan) {
  return graft::c::MakePlan(plan, args);
}

graft_status graft_varlen_attention_launch(const graft_plan* plan,
                                           const graft_varlen_args* args,
                                           const graft_launch* launch) {
  return graft::c::LaunchPlan(plan, launch, args);
}

graft_status graft_varlen_attention_status(const graft_plan* plan,
                                           const graft_launch* launch) {
  return graft::c::Guard(
      [&] { return graft::c::ReadPlanStatus(plan, launch); });
}

void graft_plan_free(graft_plan* plan) { delete plan; }

const char* graft_plan_kernel(const graft_plan* plan) {
  if (plan == nullptr) return nullptr;
  return std::visit([](const auto& own) { return own.kernel().c_str(); },
                    plan->of);
}

size_t graft_plan_workspace_bytes(const graft_plan* plan) {
  if (plan == nullptr) return 0;
  return std::visit([](const auto& own) { return own.workspace_bytes(); },
                    plan->of);
}
