// Follows axes through layout ops. Every axis is a mixed-radix number whose
// digits are factors; a reshape regroups digits, splitting one if it must. So
// an axis is known by where it came from, never by its size.
#pragma once

#include <optional>
#include <vector>

#include "graft/ir/builder.h"

namespace graft {

using Factor = int;
// Most significant first. An axis of extent 1 has no factors.
using Factors = std::vector<Factor>;
// The factors of each axis of a tensor.
using IndexMap = std::vector<Factors>;

bool Contains(const Factors& factors, Factor factor);

class FactorTable {
 public:
  Factors NewAxis(const Dim& extent);
  IndexMap NewMap(const Shape& shape);

  // In terms of the factors that have not been split.
  Factors Leaves(const Factors& factors) const;
  Factors Leaves(const IndexMap& map) const;
  Dim Extent(const Factors& factors) const;

  // The map of `operand` given that of the node's result, and the other way
  // round. For elementwise, cast and layout ops; empty where axes mix.
  std::optional<IndexMap> ToOperand(const Node& node, const IndexMap& result,
                                    const Shape& operand);
  std::optional<IndexMap> ToResult(const Node& node, const IndexMap& operand);

  // Adds the layout ops that take `value` from one map to another. Factors that
  // only `to` has are broadcast.
  Value Arrange(Builder& builder, Value value, const IndexMap& from,
                const IndexMap& to) const;

 private:
  struct Entry {
    Dim extent;
    Factors parts;
  };

  std::optional<IndexMap> Regroup(const IndexMap& map, const Shape& shape);

  std::vector<Entry> entries_;
};

// The map of a tensor of `shape` that broadcasts to one with `map`.
IndexMap Unbroadcast(const IndexMap& map, const Shape& shape);

}  // namespace graft
