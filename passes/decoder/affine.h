// Integer tensors whose elements are linear in their coordinates, as the
// indices of an assignment to a slice are, however an exporter spells them.
#pragma once

#include <optional>
#include <vector>

#include "graft/ir/graph.h"
#include "graft/ir/view.h"

namespace graft {

// An element is the offset of a View plus its coordinates times the strides.
// Positions count as the columns that they are in rows without padding.
class AffineValues {
 public:
  // The region may grow.
  AffineValues(const Region& region, const SymbolRanges& ranges)
      : region_(region), ranges_(ranges) {}

  // The elements in row-major order, in the value's shape or a finer one.
  std::optional<View> Flat(Value value);
  // In the value's own shape.
  std::optional<View> Shaped(Value value);

 private:
  std::optional<View> OfNode(const Node& node);
  std::optional<View> OfElementwise(const Node& node);
  std::optional<View> OfGather(const Node& node);

  const Region& region_;
  const SymbolRanges& ranges_;
  std::vector<std::optional<View>> known_;
};

}  // namespace graft
