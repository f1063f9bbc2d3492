// Softmax attention as the graph computes it, whatever its spelling.
#pragma once

#include <optional>
#include <set>

#include "graft/passes/recognition/probe.h"

namespace graft::recognition {

// select(keep, x * factor, 0)
struct Gate {
  Expr factor = 0;
  Expr keep = 0;
};

// output gate(softmax(scores, sink) * value gate(value))
struct SoftmaxMatch {
  explicit SoftmaxMatch(Formula& f)
      : on_values{f.Number(DType::kF32, 1), f.Bool(true)},
        on_output(on_values) {}

  Operands operands;
  Expr scores = 0;  // In terms of the score.
  std::optional<Expr> sink;
  EmptyRow empty_row = EmptyRow::kNan;
  // No maximum is subtracted, so a low score has no weight even in a row that
  // has no higher one.
  bool underflows = false;
  Gate on_values;  // It does not depend on the query,
  Gate on_output;  // nor this on the key.
};

// The nodes that lead from a softmax or an exponential to the probe's root.
struct WeightsPath {
  int anchor = 0;
  int product = 0;        // Of weights and values.
  std::set<int> reached;  // Those between the two.
};

Miss MatchSoftmax(Probe& probe, const WeightsPath& path, SoftmaxMatch& match);

// Finds the product of query and key in `match.scores`, and sets `product` to
// its read there. Keys and values must be known.
Miss MatchProduct(Probe& probe, int anchor, SoftmaxMatch& match, Expr& product);

// The probe's root is an `attention` op. False if it is best left as it is.
bool MatchAttentionOp(Probe& probe, SoftmaxMatch& match);

// Builds arm 1.
Miss WriteSoftmaxArm(Probe& probe, const SoftmaxMatch& match);

}  // namespace graft::recognition
