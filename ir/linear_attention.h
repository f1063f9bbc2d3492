// The explicit linear attention op.
#pragma once

#include <string>
#include <vector>

#include "graft/ir/attention.h"

namespace graft {

// How a token changes the state of linear attention.
enum class UpdateRule : uint8_t {
  kNormalised,
  kLinear,
  kGated,
  kDelta,
  kGatedDelta,
};

constexpr auto EnumNames(UpdateRule) {
  return std::array{"normalised", "linear", "gated", "delta", "gated_delta"};
}

// Under kNormalised, with f(x) = elu(x) + 1, a query q gives
//   f(q) * sum(f(k)^T v) / (f(q) * sum(f(k)^T) + epsilon)
// over the keys that it sees, or zero if that denominator is zero. Query, key
// and value are as for `attention`, and so are positions. Two more f32 operands
// may follow, the sums over earlier keys: [batch, kv_heads, d, dv] and
// [batch, kv_heads, d]. Every query sees those, and the op returns both again,
// with all of its keys added.
//
// The other rules are recurrences, which are always causal. Each head of the
// values has a state S of [d, dv], and each token does
//   S = diag(exp(decay)) S        if the rule is gated,
//   v = beta * (v - S^T k)        if it is a delta rule,
//   S = S + k v^T,  output = scale * S^T q.
// The operands are query and key [batch, their heads, tokens, d], whose heads
// each divide those of value [batch, heads, tokens, dv]; then those of the
// rule; then, optionally, the f32 state [batch, heads, d, dv], which the op
// returns again. Decay and beta are f32 or of the query's type, and broadcast
// to [batch, heads, tokens]; a decay of rank 4 has a last axis of channels.
struct LinearAttention {
  static constexpr std::string_view kName = "linear_attention";
  static constexpr int kArity = kVariadic;
  static constexpr bool kHasDecomposition = true;
  bool causal = false;
  double epsilon = 0;
  HeadOrder head_order = HeadOrder::kGrouped;
  // The kernel that runs the op. Planning sets it and ignores what it was.
  std::string kernel;
  UpdateRule update_rule = UpdateRule::kNormalised;
  double scale = 1;

  static constexpr auto Attributes() {
    return std::tuple{Attribute{"update_rule", &LinearAttention::update_rule},
                      Attribute{"scale", &LinearAttention::scale},
                      Attribute{"causal", &LinearAttention::causal},
                      Attribute{"epsilon", &LinearAttention::epsilon},
                      Attribute{"head_order", &LinearAttention::head_order},
                      Attribute{"kernel", &LinearAttention::kernel}};
  }
  absl::StatusOr<std::vector<Type>> Infer(OperandTypes operands) const;

  bool is_recurrence() const { return update_rule != UpdateRule::kNormalised; }
  bool has_decay() const {
    return update_rule == UpdateRule::kGated ||
           update_rule == UpdateRule::kGatedDelta;
  }
  bool has_beta() const {
    return update_rule == UpdateRule::kDelta ||
           update_rule == UpdateRule::kGatedDelta;
  }
  // Positions among the operands, of those that the op has.
  static constexpr size_t kDecayOperand = 3;
  size_t beta_operand() const { return kDecayOperand + (has_decay() ? 1 : 0); }
  size_t state_operand() const { return beta_operand() + (has_beta() ? 1 : 0); }
};

// The rule of a recurrence with these parts.
UpdateRule RuleWith(bool decay, bool beta);

}  // namespace graft
