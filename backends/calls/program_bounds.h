// What the host knows of the bounds on a call's scores.
#pragma once

#include <optional>

#include "graft/backends/calls/call.h"
#include "graft/backends/calls/tile_bounds.h"

namespace graft::attention {

bounds::Type BoundsType(DType dtype);
// For a cast or a function.
bounds::Operation BoundsOperation(const ScoreTerm& term);
// Of a Box, for the index of the batch, head, query or key.
constexpr int AxisOf(TermKind index) {
  return static_cast<int>(index) - static_cast<int>(TermKind::kBatch);
}
// As the kernels read it.
double ValueOf(const ScoreTerm& constant);

// Nothing for a tensor that the call lacks.
std::optional<DType> ScoreTensorType(const Call& call, int tensor);

// Whether a bias, a mask or the program may leave a tile no weight.
bool MayHideTiles(const Call& call);
// Whether that may take a finite score, whose proof needs bounds on products.
bool MayHideFinitely(const Call& call);

}  // namespace graft::attention
