// Takes the scores of an attention op apart into what ONNX's Attention can do
// to them: a factor, and a mask that is added.
#pragma once

#include <limits>

#include "graft/ir/folding_builder.h"

namespace graft::onnx {

// The scores are `products * factor + mask`, where the products have been
// scaled and capped. Each value is invalid where it would change nothing.
struct ScoreParts {
  static constexpr double kHidden = -std::numeric_limits<double>::infinity();

  Value factor;  // The same for all keys.
  Value mask;
  // A score that is replaced by a finite fill has the fill in the mask, so its
  // product must be kept from counting. That is done by a key of zeros where
  // this is false,
  Value kept_keys;
  // or else by a query of zeros in a row that has only fills up to this one.
  double highest_fill = kHidden;
  // Whether the mask has a bias that may be as low as a fill.
  bool biased = false;
};

// Whether a value is a product or a small constant, in any layout: a bias that
// is no more likely to reach a fill than a score is. So are the `known` ones.
bool IsModerate(const Region& region, Value value,
                const std::set<Value>& known = {});

// `op` has neither a scale nor a softcap.
absl::StatusOr<ScoreParts> TakeScoresApart(FoldingBuilder& builder,
                                           const Attention& op,
                                           std::span<const Value> operands,
                                           const std::set<Value>& moderate);

// With leading axes of 1.
Value AsRank4(Builder& builder, Value value);

}  // namespace graft::onnx
