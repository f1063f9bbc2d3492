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
  Call(graft_attention, &args, Stream(stream));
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
  Call(graft_attention_backward, &forward, &args, Stream(stream));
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
  Call(graft_linear_attention, &args, Stream(stream));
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
  Call(graft_varlen_attention, &args, Stream(stream));
}

}  // namespace

void BindKernels(nb::module_& module) {
  for (const auto& [name, function] : {std::pair("attention", &Attention),
                                       {"attention_backward", &Backward},
                                       {"linear_attention", &Linear},
                                       {"varlen_attention", &Varlen}}) {
    module.def(name, function, nb::arg("operands"), nb::arg("kernel").none(),
               nb::arg("stream"), nb::arg("settings"));
  }
}

}  // namespace graft::python
