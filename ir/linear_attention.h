// The explicit linear attention op.
#pragma once

#include <string>
#include <vector>

#include "graft/ir/attention.h"

namespace graft {

// With f(x) = elu(x) + 1, a query q gives
//   f(q) * sum(f(k)^T v) / (f(q) * sum(f(k)^T) + epsilon)
// over the keys that it sees, or zero if that denominator is zero. Query, key
// and value are as for `attention`, and so are positions.
//
// The recurrent form takes two more f32 operands, the sums over earlier keys:
// [batch, kv_heads, d, dv] and [batch, kv_heads, d]. Every query sees those,
// and the op returns both again, with all of its keys added.
struct LinearAttention {
  static constexpr std::string_view kName = "linear_attention";
  static constexpr int kArity = kVariadic;
  static constexpr bool kHasDecomposition = true;
  bool causal = false;
  double epsilon = 0;
  HeadOrder head_order = HeadOrder::kGrouped;
  // The kernel that runs the op. Planning sets it and ignores what it was.
  std::string kernel;

  static constexpr auto Attributes() {
    return std::tuple{Attribute{"causal", &LinearAttention::causal},
                      Attribute{"epsilon", &LinearAttention::epsilon},
                      Attribute{"head_order", &LinearAttention::head_order},
                      Attribute{"kernel", &LinearAttention::kernel}};
  }
  absl::StatusOr<std::vector<Type>> Infer(OperandTypes operands) const;
};

}  // namespace graft
