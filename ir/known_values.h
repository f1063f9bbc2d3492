// Evaluates small tensors while a graph is built. Integer elements may be
// symbolic, which is how exporters' shape arithmetic folds into sizes.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "graft/ir/graph.h"

namespace graft {

inline constexpr int64_t kMaxKnownElements = 64;

// An element: `real` for a float type, `integer` for the others.
struct KnownElement {
  Dim integer;
  double real = 0;
};

struct KnownTensor {
  DType dtype = DType::kI64;
  Extents shape;
  std::vector<KnownElement> elements;

  // Empty if an element is symbolic.
  std::optional<Tensor> ToTensor() const;
};

// The node's value given those of its operands, if it is small and exactly
// determined for all symbol values in `ranges`.
std::optional<KnownTensor> EvaluateKnown(
    const Node& node, std::span<const KnownTensor* const> operands,
    const SymbolRanges& ranges);

}  // namespace graft
