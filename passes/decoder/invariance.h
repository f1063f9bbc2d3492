// Proves which ways to call a decoder give a sequence the logits that it gets
// alone and in one call, up to rounding. It knows no model and no hardware.
//
// It takes activations to be finite, and scores to be small beside the fill of
// a mask. What it cannot follow, it does not prove.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "graft/passes/decoder/binding.h"

namespace graft {

// A node that reads the length of the sequence, as LongRoPE and dynamic RoPE do
// to choose their frequencies.
class LengthUse {
 public:
  // `effect` is in terms of dependence::kLength.
  LengthUse(std::string node, Dim effect)
      : node_(std::move(node)), effect_(std::move(effect)) {}

  const std::string& node() const { return node_; }
  // Whether the node gives the same for all these lengths.
  bool IsSteady(const Range& lengths) const;
  // Whether it chooses among a few results, as against scaling with the length.
  bool IsSwitch() const;

 private:
  std::string node_;
  Dim effect_;
};

// Why something could not be proved, naming the node at fault.
using Doubt = std::optional<std::string>;

// Each claim is proved unless it has a doubt. They hold for calls between which
// all `length_uses` are steady.
struct Invariance {
  // Rows of one length do not affect each other.
  Doubt rows;
  // Nor do rows that are padded on the left to one length.
  Doubt padding;
  // It does not matter where calls start and end. So a prompt may be fed in
  // parts, and the cache of a sequence serves every start of it.
  Doubt parts;
  // It has no control op. Nothing is proved of one that has.
  Doubt straight;

  std::vector<LengthUse> length_uses;
  // The most tokens that the model's tables of positions allow, if it has any.
  std::optional<int64_t> positions;
};

// If the decoder has length uses, this rewrites it so that they read
// past + new + later: every part of a prompt then sees the length of the whole.
absl::StatusOr<Invariance> ProveInvariance(BoundDecoder& decoder);

}  // namespace graft
