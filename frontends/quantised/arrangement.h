// Follows a product's operand back to the quantised tensors that it is made of.
#pragma once

#include "graft/frontends/quantised/panels.h"
#include "graft/ir/graph.h"

namespace graft::quantised {

// The rows of a constant along an axis, if they are to be packed.
using SourceOf =
    std::function<std::optional<RowSource>(const Tensor&, int64_t axis)>;

// A value as rows along one axis, numbered in the row-major order of the rest.
struct Arrangement {
  std::vector<RowSource> sources;  // All of one format.
  std::function<RowPlace(int64_t row)> place;
  std::string key;                       // As that of a RowSource.
  std::shared_ptr<const Extents> order;  // Likewise.
};

// It follows casts, layout ops, concatenations and gathers of constant indices,
// as long as they keep each row whole.
std::optional<Arrangement> Arrange(const Region& region, Value value,
                                   int64_t axis, const SourceOf& source_of);

}  // namespace graft::quantised
