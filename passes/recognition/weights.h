// The weights that one product puts on its values.
#pragma once

#include <optional>
#include <vector>

#include "graft/passes/recognition/denominator.h"
#include "graft/passes/recognition/softmax_match.h"

namespace graft::recognition {

struct Weights {
  SoftmaxMatch match;
  // Of one weight. Those that are understood are taken out.
  Factors factors;
  // A read of a softmax, an exponential, or a function like the sigmoid.
  Expr numerator = 0;
  Denominator denominator;
  // Where the keys are among the columns. A sink has no segment.
  std::optional<size_t> segment;
  Dim start;
  std::vector<Expr> shared_masks;  // On the weights and inside the total.
  std::optional<Expr> product;     // Of query and key, as the graph reads it.

  // Whether the keys leave out exactly `count` columns of the only segment.
  bool LeavesOut(const IndexSpace& space, int64_t count) const;
};

inline bool IsExponential(const Term& term) {
  return term.Is(Fn::kExp) || term.Is(Fn::kSigmoid) || term.Is(Fn::kTanh);
}

// Whether `x` could be the numerator of a weight on `keys`.
bool IsNumerator(Probe& probe, const Vars& keys, Expr x);

// Takes numerator and denominator out of the factors, and sets the scores.
Miss ReadWeights(Probe& probe, const WeightsPath& path, Weights& weights);

// Takes the other factors out. If the weights are `alone`, their scores are in
// no other term's denominator.
enum class Company : uint8_t { kAlone, kShared };
Miss ReadGates(Probe& probe, const WeightsPath& path, Company company,
               Weights& weights);

// Node `id` stands between the probabilities and the values.
Decision Interrupted(const Probe& probe, int id);

}  // namespace graft::recognition
