// The name and the tensors of each kind of direct call.
#pragma once

#include <array>
#include <string_view>

#include "graft/runtime/dense_attention.h"

namespace graft {

template <class Arguments>
struct NamedTensor {
  std::string_view name;
  TensorRef Arguments::* tensor;
};

template <class Arguments>
struct CallFamily;

template <>
struct CallFamily<FlashArguments> {
  using A = FlashArguments;
  static constexpr std::string_view kName = Attention::kName;
  static constexpr auto kTensors = std::to_array<NamedTensor<A>>({
      {"query", &A::query},
      {"key", &A::key},
      {"value", &A::value},
      {"bias", &A::bias},
      {"mask", &A::mask},
      {"sinks", &A::sinks},
      {"alibi", &A::alibi},
      {"key_list", &A::key_list},
      {"output", &A::output},
      {"log_sum_exp", &A::log_sum_exp},
  });
};

template <>
struct CallFamily<LinearArguments> {
  using A = LinearArguments;
  static constexpr std::string_view kName = LinearAttention::kName;
  static constexpr auto kTensors = std::to_array<NamedTensor<A>>({
      {"query", &A::query},
      {"key", &A::key},
      {"value", &A::value},
      {"decay", &A::decay},
      {"beta", &A::beta},
      {"state", &A::state},
      {"normaliser", &A::normaliser},
      {"output", &A::output},
  });
};

template <>
struct CallFamily<BackwardArguments> {
  using A = BackwardArguments;
  static constexpr std::string_view kName = "attention backward";
  static constexpr auto kTensors = std::to_array<NamedTensor<A>>({
      {"query", &A::query},
      {"key", &A::key},
      {"value", &A::value},
      {"output", &A::output},
      {"log_sum_exp", &A::log_sum_exp},
      {"output_gradient", &A::output_gradient},
      {"query_gradient", &A::query_gradient},
      {"key_gradient", &A::key_gradient},
      {"value_gradient", &A::value_gradient},
  });
};

template <>
struct CallFamily<VarlenArguments> {
  using A = VarlenArguments;
  static constexpr std::string_view kName = "group_query_attention_varlen";
  // The three fixed operands, those of VarlenInput in its order, the outputs.
  static constexpr auto kTensors = std::to_array<NamedTensor<A>>({
      {"query", &A::query},
      {"cu_seqlens_q", &A::cu_seqlens_q},
      {"cu_seqlens_k", &A::cu_seqlens_k},
      {"key", &A::key},
      {"value", &A::value},
      {"past_key", &A::past_key},
      {"past_value", &A::past_value},
      {"kvcache_start", &A::kvcache_start},
      {"slot_ids", &A::slot_ids},
      {"rope_cos", &A::rope_cos},
      {"rope_sin", &A::rope_sin},
      {"position_ids", &A::position_ids},
      {"q_norm_gain", &A::q_norm_gain},
      {"k_norm_gain", &A::k_norm_gain},
      {"attn_mask", &A::attn_mask},
      {"head_sink", &A::head_sink},
      {"kept_prefix", &A::kept_prefix},
      {"k_scale", &A::k_scale},
      {"v_scale", &A::v_scale},
      {"kv_position_offset", &A::kv_position_offset},
      {"output", &A::output},
      {"log_sum_exp", &A::log_sum_exp},
      {"out_present_key", &A::out_present_key},
      {"out_present_value", &A::out_present_value},
  });
};

}  // namespace graft
