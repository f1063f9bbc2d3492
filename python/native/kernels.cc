// The direct kernels. Settings come by keyword, under the C fields' names.
#include "native.h"

namespace graft::python {
namespace {

// Zero, which is each field's default, if it is left out.
template <class T>
T Setting(const nb::kwargs& settings, const char* name) {
  return settings.contains(name) ? nb::cast<T>(settings[name]) : T{};
}

void* Stream(uintptr_t address) { return reinterpret_cast<void*>(address); }

// The three C functions of a kind of call.
template <class... Structs>
struct Functions {
  graft_status (*once)(const Structs*..., void*);
  graft_status (*plan)(const Structs*..., graft_plan**);
  graft_status (*launch)(const graft_plan*, const Structs*...,
                         const graft_launch*);
};

// Empty until a call is given it to plan.
struct Plan {
  std::unique_ptr<graft_plan, decltype(&graft_plan_free)> handle{
      nullptr, graft_plan_free};
};

graft_launch LaunchOn(uintptr_t stream, uintptr_t workspace, size_t bytes) {
  return {sizeof(graft_launch), Stream(stream),
          reinterpret_cast<void*>(workspace), bytes};
}

// Without the setting `plan`, the call itself. With an empty plan, only the
// planning; with another, its launch.
template <class... Structs>
void Perform(const Functions<Structs...>& functions, uintptr_t stream,
             const nb::kwargs& s, const Structs*... structs) {
  Plan* const plan = Setting<Plan*>(s, "plan");
  if (plan == nullptr) return Call(functions.once, structs..., Stream(stream));
  if (plan->handle == nullptr) {
    graft_plan* made = nullptr;
    const graft_status status = TryCall(functions.plan, structs..., &made);
    plan->handle.reset(made);
    return Check(status);
  }
  const graft_launch launch =
      LaunchOn(stream, Setting<uintptr_t>(s, "workspace"),
               Setting<size_t>(s, "workspace_bytes"));
  Call(functions.launch, plan->handle.get(), structs..., &launch);
}

graft_attention_args Forward(const Tensors& t, const nb::kwargs& s) {
  return {.size = sizeof(graft_attention_args),
          .query = t["query"],
          .key = t["key"],
          .value = t["value"],
          .output = t["output"],
          .log_sum_exp = t["log_sum_exp"],
          .bias = t["bias"],
          .mask = t["mask"],
          .sinks = t["sinks"],
          .alibi = t["alibi"],
          .scale = Setting<double>(s, "scale"),
          .softcap = Setting<double>(s, "softcap"),
          .causal = Setting<bool>(s, "causal"),
          .window = Setting<int64_t>(s, "window")};
}

void Attention(const Operands& operands, const Text& kernel, uintptr_t stream,
               const nb::kwargs& s) {
  const Tensors t(operands);
  graft_attention_args args = Forward(t, s);
  args.kernel = OrNull(kernel);
  Perform(Functions<graft_attention_args>{graft_attention, graft_attention_plan,
                                          graft_attention_launch},
          stream, s, &args);
}

void Backward(const Operands& operands, const Text& kernel, uintptr_t stream,
              const nb::kwargs& s) {
  const Tensors t(operands);
  const graft_attention_args forward = Forward(t, s);
  const graft_backward_args args = {
      .size = sizeof(args),
      .output_gradient = t["output_gradient"],
      .query_gradient = t["query_gradient"],
      .key_gradient = t["key_gradient"],
      .value_gradient = t["value_gradient"],
      .nondeterministic = Setting<bool>(s, "nondeterministic"),
      .kernel = OrNull(kernel)};
  Perform(
      Functions<graft_attention_args, graft_backward_args>{
          graft_attention_backward, graft_attention_backward_plan,
          graft_attention_backward_launch},
      stream, s, &forward, &args);
}

void Linear(const Operands& operands, const Text& kernel, uintptr_t stream,
            const nb::kwargs& s) {
  const Tensors t(operands);
  const graft_linear_args args = {.size = sizeof(args),
                                  .query = t["query"],
                                  .key = t["key"],
                                  .value = t["value"],
                                  .output = t["output"],
                                  .state = t["state"],
                                  .normaliser = t["normaliser"],
                                  .causal = Setting<bool>(s, "causal"),
                                  .kernel = OrNull(kernel)};
  Perform(Functions<graft_linear_args>{graft_linear_attention,
                                       graft_linear_attention_plan,
                                       graft_linear_attention_launch},
          stream, s, &args);
}

void Varlen(const Operands& operands, const Text& kernel, uintptr_t stream,
            const nb::kwargs& s) {
  const Tensors t(operands);
  const graft_varlen_args args = {
      .size = sizeof(args),
      .query = t["query"],
      .key = t["key"],
      .value = t["value"],
      .output = t["output"],
      .log_sum_exp = t["log_sum_exp"],
      .cu_seqlens_q = t["cu_seqlens_q"],
      .cu_seqlens_k = t["cu_seqlens_k"],
      .past_key = t["past_key"],
      .past_value = t["past_value"],
      .kvcache_start = t["kvcache_start"],
      .slot_ids = t["slot_ids"],
      .rope_cos = t["rope_cos"],
      .rope_sin = t["rope_sin"],
      .position_ids = t["position_ids"],
      .q_norm_gain = t["q_norm_gain"],
      .k_norm_gain = t["k_norm_gain"],
      .attn_mask = t["attn_mask"],
      .head_sink = t["head_sink"],
      .kept_prefix = t["kept_prefix"],
      .k_scale = t["k_scale"],
      .v_scale = t["v_scale"],
      .kv_position_offset = t["kv_position_offset"],
      .scale = Setting<double>(s, "scale"),
      .softcap = Setting<double>(s, "softcap"),
      .qk_norm_eps = Setting<double>(s, "qk_norm_eps"),
      .causal = Setting<bool>(s, "causal"),
      .window = Setting<int64_t>(s, "window"),
      .rotary_interleaved = Setting<bool>(s, "rotary_interleaved"),
      .max_seqlen_q = Setting<int64_t>(s, "max_seqlen_q"),
      .max_seqlen_k = Setting<int64_t>(s, "max_seqlen_k"),
      .batch_invariant = Setting<bool>(s, "batch_invariant"),
      .asynchronous = Setting<bool>(s, "asynchronous"),
      .kernel = OrNull(kernel)};
  Perform(Functions<graft_varlen_args>{graft_varlen_attention,
                                       graft_varlen_attention_plan,
                                       graft_varlen_attention_launch},
          stream, s, &args);
}

}  // namespace

void BindKernels(nb::module_& module) {
  nb::class_<Plan>(module, "Plan")
      .def(nb::init<>())
      .def("kernel",
           [](const Plan& p) { return graft_plan_kernel(p.handle.get()); })
      .def("workspace_bytes",
           [](const Plan& p) {
             return graft_plan_workspace_bytes(p.handle.get());
           })
      .def("check", [](const Plan& p, uintptr_t stream, uintptr_t workspace,
                       size_t bytes) {
        const graft_launch launch = LaunchOn(stream, workspace, bytes);
        Call(graft_varlen_attention_status, p.handle.get(), &launch);
      });
  for (const auto& [name, function] : {std::pair("attention", &Attention),
                                       {"attention_backward", &Backward},
                                       {"linear_attention", &Linear},
                                       {"varlen_attention", &Varlen}}) {
    module.def(name, function, nb::arg("operands"), nb::arg("kernel").none(),
               nb::arg("stream"), nb::arg("settings"));
  }
}

}  // namespace graft::python
