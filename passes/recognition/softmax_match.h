// Softmax attention as the graph computes it, whatever its spelling.
#pragma once

#include <optional>
#include <set>
#include <vector>

#include "graft/passes/recognition/probe.h"

namespace graft::recognition {

// select(keep, x * factor, 0)
struct Gate {
  Expr factor = 0;
  Expr keep = 0;

  bool operator==(const Gate&) const = default;
};

// fn(the sum of a row's weights, epsilon)
struct Renormaliser {
  Fn fn = Fn::kAdd;
  double epsilon = 0;
};

// output gate(pair gate(softmax(scores, sink)) * value gate(value)), over keys
// that one product scores.
struct SoftmaxMatch {
  explicit SoftmaxMatch(Formula& f)
      : on_values{f.Number(DType::kF32, 1), f.Bool(true)},
        on_output(on_values),
        on_pairs(on_values),
        pair_mask(on_values.keep) {}

  Operands operands;
  Expr scores = 0;  // In terms of the score.
  std::optional<Expr> sink;
  EmptyRow empty_row = EmptyRow::kNan;
  // No maximum is subtracted, so a low score has no weight even in a row that
  // has no higher one.
  bool underflows = false;
  Gate on_values;  // It does not depend on the query,
  Gate on_output;  // nor this on the key.
  Gate on_pairs;
  Expr pair_mask;  // A condition that multiplies the weights, as 1 or 0.
  // Divides the weights after those two.
  std::optional<Renormaliser> renormaliser;

  // Without a product, a match is one column: `scores` is its logit, and the
  // output gate holds its value.
  bool has_product() const { return operands.query.value.valid(); }
};

// Columns of a softmax that no product scores, such as a sink.
struct Logits {
  Vars keys;
  Expr logit = 0;
};

// One softmax: the terms that it weighs, and the columns of its denominator.
// Weights that are not normalised, as in sigmoid attention, have no columns.
struct SoftmaxParts {
  std::vector<SoftmaxMatch> terms;
  std::vector<size_t> counted;       // These terms' columns,
  std::vector<SoftmaxMatch> spares;  // other keys, whose values do not matter,
  std::vector<Logits> logits;        // and these.
  int anchor = 0;                    // The node that names the softmax.
};

// The probe's root is the sum of all their terms.
using Mixture = std::vector<SoftmaxParts>;

// The nodes that lead from a softmax, an exponential or a sigmoid to the
// probe's root.
struct WeightsPath {
  int anchor = 0;
  int product = 0;        // Of weights and values.
  std::set<int> reached;  // Those between the two.
};

Miss MatchSoftmax(Probe& probe, const WeightsPath& path, Mixture& mixture);

// Finds the product of query and key in `match.scores`, and sets `product` to
// its read there. Keys and values must be known.
Miss MatchProduct(Probe& probe, int anchor, SoftmaxMatch& match, Expr& product);

// `x` with the score in place of that read.
Expr Scored(Formula& f, Expr x, Expr product);

// The probe's root is an `attention` op. False if it is best left as it is.
bool MatchAttentionOp(Probe& probe, SoftmaxMatch& match);

// Both build arm 1.
Miss WriteSoftmaxArm(Probe& probe, const SoftmaxMatch& match);
Miss WriteMixtureArm(Probe& probe, const Mixture& mixture);

}  // namespace graft::recognition
