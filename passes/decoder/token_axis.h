// Writes an op of one token for many at once, along a new first axis.
#pragma once

#include <optional>
#include <vector>

#include "graft/ir/builder.h"

namespace graft {

class TokenAxis {
 public:
  TokenAxis(Builder& builder, Dim tokens)
      : b_(builder), tokens_(std::move(tokens)) {}

  // The operands that `differ` from token to token have the axis already, and
  // at least one does. Nothing for an op that has no such form.
  std::optional<Value> Apply(Node node, const std::vector<bool>& differ);

  // Puts the axis in the place of `axis` of a token, whose extent is 1.
  Value Into(Value x, int64_t axis);
  // The reverse.
  Value OutOf(Value x, int64_t axis);
  Value Move(Value x, int64_t from, int64_t to);
  // A token's shape, with the axis.
  Shape Before(Shape shape) const;

 private:
  Value WithRank(Value x, size_t rank);
  std::optional<Value> ApplyGather(Node node, const std::vector<bool>& differ);

  Builder& b_;
  Dim tokens_;
};

}  // namespace graft
