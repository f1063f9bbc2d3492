// Writes a match as one `attention` op.
#pragma once

#include <optional>

#include "graft/passes/recognition/arm_writer.h"
#include "graft/passes/recognition/softmax_match.h"

namespace graft::recognition {

enum class Results : uint8_t { kOutput, kLogSumExp, kBoth };

struct OpRequest {
  Results results = Results::kOutput;
  // Added to the scores last of all, and in this order.
  std::vector<Expr> addends;
};

struct Attended {
  Value output;  // On the root's axes, after the value gate.
  // Invalid, or false for the rows whose weights that gate replaces all.
  Value kept;
  Value log_sum_exp;  // As the op gives it, on `rows` and an axis of two.
  Axes rows;
};

// `x`, which is on `axes`, after a gate.
Value Pass(Probe& probe, const Gate& gate, Value x, const Axes& axes);

// Takes no notice of the match's gates on pairs and on the output.
Miss WriteAttention(Probe& probe, SoftmaxMatch match, const OpRequest& request,
                    Attended& attended);

}  // namespace graft::recognition
